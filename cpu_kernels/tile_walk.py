"""The kernel that walks over the tiles of a pass. For each it calls the launches' own kernels, with their words cut
down to the tile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from fusion.cpu_kernels.code import VOID, WORD, WORD_BYTES, Code, Word
from fusion.cpu_kernels.variant import EXTENTS


class TileWalk(NamedTuple):
    """Its only variant."""


class Stretch(NamedTuple):
    """Of one axis: a launch with margin `m` has the positions from `low + slope * m` up to `high - slope * m`.

    Those from `period` on go round to 0. Tiles of side `tile` begin at `low`, and before `end`.
    """

    low: int
    high: int
    slope: int
    end: int
    tile: int
    period: int


class Along(NamedTuple):
    """A launch on one axis. `axis` is its variant's, of which an item of work takes `per_item` positions."""

    origin: int
    step: int
    extent: int
    margin: int
    axis: int
    per_item: int


class PassMember(NamedTuple):
    """Then come its two `Along`, and the kernel's own words. `items` are those of the axes that are not cut."""

    words: int
    items: int
    first_access: int
    access_words: int
    after_accesses: int


def _read(code: Code, kind: type[tuple[int, ...]], address: Word) -> tuple[list[Word], Word]:
    """The fields of a record, and the address after it."""
    count = len(kind._fields)  # type: ignore[attr-defined]
    return [code.cell(address, field).get() for field in range(count)], address + count * WORD_BYTES


def build_walk() -> ir.Module:
    """A kernel whose items are boxes of two stretches. Its words are the numbers of members, of their words and
    of boxes, the members, the boxes, and the address of each member's kernel."""
    module = ir.Module()
    code = Code(module, "kernel", VOID, [WORD] * 5)
    parameters, buffers, scalars, begin, end = code.arguments
    members, length, boxes = (code.cell(parameters, n).get() for n in range(3))
    table, box_words = parameters + 3 * WORD_BYTES, 2 * len(Stretch._fields)
    kernels = table + (length + boxes * box_words) * WORD_BYTES
    words = code.address(code.builder.alloca(WORD, length.value))
    with code.loop(begin, end) as item:
        down, following = _read(code, Stretch, table + (length + item * box_words) * WORD_BYTES)
        across, _ = _read(code, Stretch, following)
        with code.loop(across[0], across[3], across[4]) as left, code.loop(down[0], down[3], down[4]) as top:
            cursor = code.variable(table)
            with code.loop(0, members) as member:
                (count, items, first, stride, last), following = _read(code, PassMember, cursor.get())
                rows, following = _read(code, Along, following)
                columns, own = _read(code, Along, following)
                cursor.set(own + count * WORD_BYTES)
                with _ranges(code, down, top, rows) as height, _ranges(code, across, left, columns) as width:
                    code.call("memcpy", WORD, words, own, count * WORD_BYTES)
                    for (start, extent), (*_, axis, per_item) in ((height, rows), (width, columns)):
                        code.cell(words, axis + EXTENTS).set(extent)
                        items *= extent.divided_up(per_item)
                        with code.loop(first, last, stride) as access:
                            offset = code.cell(words, access + 1)
                            offset.set(offset.get() + start * code.cell(words, access + 2 + axis).get())
                    code.call(code.cell(kernels, member).get(), VOID, words, buffers, scalars, 0, items)
    code.finish()
    return module


@contextmanager
def _ranges(code: Code, stretch: list[Word], corner: Word, along: list[Word]) -> Iterator[tuple[Word, Word]]:
    """The first position and the extent of what a launch has in a tile: none, one range, or two around the ends."""
    (low, high, slope, _, tile, period), (origin, step, extent, margin, _, _) = stretch, along

    def at_least(value: Word, other: Word | int) -> Word:
        return code.select(value > other, value, other)

    start = at_least(corner - margin, low + slope * margin)
    stop = (corner + tile - margin).at_most(high - slope * margin)
    with code.loop(0, stop, period) as turn:
        first, end = (at_least(each - turn - origin, 0).divided_up(step).at_most(extent) for each in (start, stop))
        with code.when(first < end):
            yield first, end - first
