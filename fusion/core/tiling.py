"""Describes launches that make one pass over memory together, tile by tile.

Each iteration of such a launch has a position on a grid of two axes, and the launch has a margin on each axis. Where
two launches touch one element, and one of them writes it, their positions differ by no more than the later one's
margin less the earlier one's. So a launch may run on any box of positions, once each earlier launch has run on that
box widened by the difference of their margins. Every element is still computed once, from the same operands.
"""

from typing import NamedTuple


class GridAxis(NamedTuple):
    """Positions run from 0 to `extent`, and distances go round the ends if it `wraps`.

    `margin` is the widest, and at most a quarter of the extent. `tile` is the side of a tile that stays in the cache.
    """

    extent: int
    wraps: bool
    margin: int
    tile: int


class Placing(NamedTuple):
    """Position `n` of loop 0's `axis` lies at `origin + step * n`. Without an axis, the whole launch is at `origin`."""

    axis: int | None
    origin: int
    step: int
    margin: int = 0


class Tiling(NamedTuple):
    """The launches of a pass follow one another, and have the same `number` and `grid`."""

    number: int
    grid: tuple[GridAxis, ...]
    placings: tuple[Placing, ...]
