"""Writes at indices by sorting them, so that one item finds all the values of an element, in their order.

The axes of the launch fall into three sets. Writes can meet only along the *length*. The offsets differ from *line* to
line, and each line is sorted apart. Across the *width* they are the same, as in `a[ids] = rows`.
"""

import math
from functools import partial

from fusion.core.dtypes import INT32, DType, unsigned_like
from fusion.core.kernel import Access
from fusion.core.layout import in_order
from fusion.core.operations import Op
from fusion.core.scatters import ScatterLaunch, combined
from fusion.core.sizes import most
from fusion.gpu_kernels.generate import generate, needs_wide_offsets
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.recipes import Recipe
from fusion.gpu_kernels.sorts import SortJob, add_sort
from fusion.gpu_kernels.source import Call, Source, c_type, sections
from fusion.gpu_kernels.spellings import spell

_BLOCK_BITS = 5  # as in scatters.cl


def combination(source: Source, scatter: ScatterLaunch, old: str, new: str) -> str:
    """An expression for what an element becomes."""

    def apply(op: Op, dtype: DType, *operands: tuple[str, DType]) -> tuple[str, DType]:
        return (
            f"(({c_type(dtype)})({spell(source, op, [text for text, _ in operands], operands[-1][1], dtype)}))",
            dtype,
        )

    if scatter.combiner is None:
        return new
    return combined(apply, scatter.combiner, scatter.dtype, (old, scatter.dtype), (new, scatter.dtype))[0]


def sorted_recipe(scatter: ScatterLaunch, limits: Limits) -> Recipe:
    """For any scatter."""
    return _SortedScatter(scatter, limits).recipe


class _SortedScatter:
    def __init__(self, scatter: ScatterLaunch, limits: Limits) -> None:
        self.scatter, self.recipe = scatter, Recipe()
        ordered, moving = scatter.ordered_axes, scatter.axes_of(scatter.offset)
        free = [axis for axis in range(len(scatter.extents)) if axis not in ordered]
        self.line_axes, self.width_axes = (
            [axis for axis in free if (axis in moving) == each] for each in (True, False)
        )
        self.lines, self.length, self.width = (
            math.prod(scatter.extents[axis] for axis in axes) for axes in (self.line_axes, ordered, self.width_axes)
        )
        self.offset_dtype, count = scatter.instructions[scatter.offset].dtype, self.lines * self.length
        staged, self.offsets = (self.recipe.workspace(count * self.offset_dtype.itemsize) for _ in range(2))
        self.order = self.recipe.workspace(count * INT32.itemsize)
        self.values = self.recipe.workspace(count * self.width * scatter.dtype.itemsize)
        self._stage(staged, [*self.line_axes, *ordered], limits)
        # An offset of -1 is the greatest in these bits too.
        bits, keys = scatter.span.bit_length(), unsigned_like(self.offset_dtype)
        add_sort(self.recipe, SortJob(self.lines, self.length, keys, bits, staged, self.offsets, self.order), limits)
        self.levels = 0
        while scatter.may_regroup and self.length >> _BLOCK_BITS * (self.levels + 2):
            self.levels += 1
            self.recipe.skeletons.append(partial(self._fold, self.levels))
        rows = self.lines * (self.length >> _BLOCK_BITS - 1) if self.levels else 0
        self.blocks = self.recipe.workspace(most(1, rows * self.width) * scatter.dtype.itemsize)
        self.recipe.skeletons.append(self._write)

    def _stage(self, offsets: int, keyed: list[int], limits: Limits) -> None:
        scatter, order = self.scatter, [*keyed, *self.width_axes]
        narrow = tuple(extent if axis in keyed else 1 for axis, extent in enumerate(scatter.extents))
        offset = scatter.offset, Access(offsets, 0, (in_order(narrow, order).strides,))
        value = scatter.value, Access(self.values, 0, (in_order(scatter.extents, order).strides,))
        together = [scatter.staging([offset, value])]
        launches = [scatter.staging([offset], keyed), scatter.staging([value])] if self.width_axes else together
        self.recipe.skeletons += [partial(generate, launch, is_cpu=limits.is_cpu) for launch in launches]

    def _begin(self, cells: int, group_size: int) -> tuple[Source, dict[str, object], int]:
        """Give each item a line, one of its `cells` and a column. Returns the templates' fields and the groups too."""
        scatter, count = self.scatter, self.lines * cells * self.width
        source = Source(needs_wide_offsets(scatter.launch, sum(scatter.reach())))
        source.line(f"const offset place = (offset)get_group_id(0) * {group_size} + get_local_id(0);")
        source.line(f"if (place >= {source.size('count', count)}) return;")
        rest, column = source.divide("place", "width", self.width) if self.width_axes else ("place", "0")
        line, cell = source.divide(rest, "cells", cells) if self.line_axes else ("0", rest)
        fields: dict[str, object] = {
            "T": c_type(scatter.dtype),
            "O": c_type(self.offset_dtype),
            "line": line,
            "cell": cell,
            "column": column,
            "length": source.size("length", self.length),
            "width": source.size("width", self.width),
            "combined": combination(source, scatter, "a", "b"),
            **{name: source.buffer(getattr(self, name)) for name in ("offsets", "order", "values", "blocks")},
        }
        source.paste(sections("scatters.cl")["runs"], fields)
        return source, fields, -(-count // group_size)

    def _fold(self, level: int, group_size: int) -> Call:
        source, fields, groups = self._begin(self.length >> _BLOCK_BITS * level, group_size)
        start, below = (sum(self.length >> _BLOCK_BITS * n for n in range(1, each)) for each in (level, level - 1))
        sizes = {"level": level, "start": start, "start_below": below}
        source.paste(
            sections("scatters.cl")["fold"], fields | {name: source.size(name, n) for name, n in sizes.items()}
        )
        return source.finish((), groups, group_size)

    def _write(self, group_size: int) -> Call:
        scatter, (source, fields, groups) = self.scatter, self._begin(self.length, group_size)
        terms = [source.size("first", scatter.access.offset)]
        for axes, rest in ((self.line_axes, str(fields["line"])), (self.width_axes, str(fields["column"]))):
            for axis in reversed(axes):
                position = rest
                if axis != axes[0]:
                    rest, position = source.divide(rest, f"extent{axis}", scatter.extents[axis])
                terms.append(f"{position} * {source.size(f'stride{axis}', scatter.strides[axis])}")
        fields["address"], fields["levels"] = " + ".join(terms), source.size("levels", self.levels)
        fields["target"] = source.buffer(scatter.access.buffer)
        source.paste(sections("scatters.cl")["assign" if scatter.combiner is None else "combine"], fields)
        return source.finish((), groups, group_size)
