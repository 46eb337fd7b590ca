"""What a layout is, and what all the ways of choosing one share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fusion.core.kernel import Launch
from fusion.core.operations import PRIMITIVES, Op

VECTOR_BYTES = 16
# About as many items as the largest GPUs hold at once.
BUSY_ITEMS = 1 << 18
# Image channels and coordinates: an axis this short is unrolled, and its extent becomes part of the variant.
SHORT_AXIS = 4
# Under this length neighbouring items would not fill a 128-byte line between them, were each to take several steps.
LONG_AXIS = 128
# Bounds on what one item unrolls, in the cost units of `PRIMITIVES`.
_UNROLLED_COST = 4096
# A CPU hides no latency by unrolling, and its compiler takes far longer over each copy.
_CPU_UNROLLED_COST = 256
_ACCESS_COST = 4


class Tile(NamedTuple):
    """What one item takes of an axis at a time: `repeat` evenly spaced runs of `vector` neighbours.

    If `whole`, the axis has exactly `vector` elements.
    """

    axis: int
    vector: int = 1
    repeat: int = 1
    whole: bool = False


@dataclass(frozen=True, slots=True)
class GroupLayout:
    """`tiles[loop]` are unrolled in each item, and `order` lists the axes of loop 0, the densest last.

    With `sharing`, a team of `team` items works on each tile of loop 0 and divides the loops directly inside it.
    Its members are neighbours for "rows", and as far apart as the group allows for "columns". The team's size is a
    run-time value, unless it is `fitted`. If `held`, one tile for each member covers those loops, and the values
    `kept` stay in registers.

    With `block_width`, a group takes a rectangle of the last two axes of `order`, this many tiles wide.
    """

    tiles: tuple[tuple[Tile, ...], ...]
    order: tuple[int, ...]
    group_size: int
    sharing: Literal["rows", "columns"] | None = None
    team: int = 1
    fitted: bool = False
    held: bool = False
    kept: tuple[int, ...] = ()
    block_width: int = 0


def most_lanes(launch: Launch, is_cpu: bool) -> int:
    """How many copies of the kernel's body an item may hold."""
    ops = [instruction.op for instruction in launch.kernel.instructions if instruction.op != Op.CONSTANT]
    cost = sum(PRIMITIVES[op].cost if op in PRIMITIVES else _ACCESS_COST for op in ops)
    return floor_power((_CPU_UNROLLED_COST if is_cpu else _UNROLLED_COST) // cost)


def children(launch: Launch, loop: int) -> list[int]:
    return [child for child, parent in enumerate(launch.kernel.parents) if parent == loop]


def to_end(order: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*(other for other in order if other != axis), axis)


def run_step(runs: int) -> int:
    """Fitted rows take a multiple of this many runs, which makes four sizes between one power of two and the next."""
    return max(1, ceiling_power(runs) // 8)


def floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def ceiling_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
