"""Launches that write at indices, with a result that does not depend on the order in which items run.

Where no two writes can disagree, or integers are added, the kernel that computes the values writes them too. All
others are stored, and their offsets sorted: see `sorted_scatters`.
"""

import math
from dataclasses import replace
from functools import partial

from fusion.core.dtypes import UINT32, UINT64, unsigned_like
from fusion.core.kernel import Launch
from fusion.core.operations import Op
from fusion.core.scatters import ScatterLaunch
from fusion.core.schedule import schedule
from fusion.core.sizes import least, pinned
from fusion.gpu_kernels.generate import needs_wide_offsets
from fusion.gpu_kernels.lanes import Scope, lanes_of, when
from fusion.gpu_kernels.layouts.choice import choose_layout
from fusion.gpu_kernels.loops import Loops
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.recipes import Recipe
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.sorted_scatters import combination, sorted_recipe
from fusion.gpu_kernels.source import Call, Source, c_type

# A group may add into a table in local memory first. Each of these lengths is a kernel of its own.
_TABLE_LENGTHS = (1024, 4096, 11264)
_WRITES_PER_ENTRY, _GROUPS_PER_UNIT = 8, 16


def scatter_recipe(launch: Launch, limits: Limits) -> Recipe:
    """For a launch whose kernel has a scatter."""
    scatter = ScatterLaunch(launch)
    ordered = scatter.ordered_axes
    agree = scatter.combiner is None and scatter.axes_of(scatter.value).isdisjoint(ordered)
    is_atomic = scatter.combiner == Op.ADD and scatter.dtype.kind != "f" and scatter.dtype.itemsize >= 4
    if ordered and not agree and not is_atomic:
        return sorted_recipe(scatter, limits)
    return Recipe([partial(_at_once, scatter, bool(ordered) and is_atomic, limits)])


def _at_once(scatter: ScatterLaunch, is_atomic: bool, limits: Limits, group_size: int) -> Call:
    return _ScatterRenderer(scatter, is_atomic, limits, group_size).call()


class _ScatterRenderer(Renderer):
    def __init__(self, scatter: ScatterLaunch, is_atomic: bool, limits: Limits, group_size: int) -> None:
        launch, (self.lowest, self.reach) = scatter.launch, scatter.reach()
        layout = choose_layout(launch, group_size, limits.is_cpu)
        source = Source(needs_wide_offsets(launch, self.lowest + self.reach))
        super().__init__(launch, replace(layout, tiles=pinned(layout.tiles), block_width=0), source)
        self.scatter, self.is_atomic, self.limits = scatter, is_atomic, limits
        self.loops = Loops(source, launch, self.layout)
        value = self.instructions[scatter.value]
        is_count = (value.op, value.attribute) == (Op.CONSTANT, 1) and launch.iterations(0) < 1 << 32
        self.halves = ("lows",) if is_count or scatter.dtype.itemsize == 4 else ("lows", "highs")
        self.table = self._table_length() if is_atomic else 0

    def _table_length(self) -> int:
        if self.launch.iterations(0) < _WRITES_PER_ENTRY * self.reach:
            return 0
        room = self.limits.local_bytes // (UINT32.itemsize * len(self.halves))
        return next((length for length in _TABLE_LENGTHS if length <= room and self.reach <= length), 0)

    def call(self) -> Call:
        source, size, body = self.source, self.layout.group_size, schedule(self.launch.kernel)
        source.line("const int item = get_local_id(0);")
        if not self.table:
            self.body(self.loops.enter(), body)
            return source.finish(self.launch.scalars, self.loops.groups, size)
        entries = f"for (int entry = item; entry < {source.size('reach', self.reach)}; entry += {size})"
        with source.block(entries):
            for name in self.halves:
                source.line(f"{source.local_array(name, 'uint', self.table)}[entry] = 0;")
        source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        with self.loops.in_turns() as scope:
            self.body(scope, body)
        source.line("barrier(CLK_LOCAL_MEM_FENCE);")
        with source.block(entries):
            total = "lows[entry]" if len(self.halves) == 1 else "upsample(highs[entry], lows[entry])"
            place = self._place(f"{source.size('lowest', self.lowest)} + entry")
            source.line(f"if ({total} != 0) {self._add_atomically(place, total)}")
        worthwhile = math.prod(self.scatter.extents) // (_WRITES_PER_ENTRY * self.reach)
        groups = least(self.loops.groups, worthwhile, self.limits.units * _GROUPS_PER_UNIT)
        return source.finish(self.launch.scalars, groups, size)

    def write(self, scope: Scope, n: int) -> None:
        if n != self.scatter.position:
            super().write(scope, n)
            return
        addresses = self.addresses(scope, n)
        for lane in lanes_of(self.unrolled[0]):
            value, offset = self.operands(n, lane)
            condition = " && ".join(filter(None, (scope.exists(lane), f"{offset} >= 0")))
            self.source.line(when(condition, self._statement(f"{addresses.offset(lane)} + {offset}", value)))

    def _statement(self, address: str, value: str) -> str:
        if self.table:
            entry = f"({address} - {self.source.size('lowest', self.lowest)})"
            if len(self.halves) == 1:
                return f"atomic_add(lows + {entry}, (uint){value});"
            return f"{self.source.helper('add_halves', UINT64)}(lows + {entry}, highs + {entry}, {value});"
        place = self._place(address)
        if self.is_atomic:
            return self._add_atomically(place, value)
        return f"*{place} = {combination(self.source, self.scatter, f'(*{place})', value)};"

    def _place(self, address: str) -> str:
        buffer = self.source.buffer(self.scatter.access.buffer)
        return f"((__global {c_type(self.scatter.dtype)} *){buffer} + ({address}))"

    def _add_atomically(self, place: str, value: str) -> str:
        word = unsigned_like(self.scatter.dtype)
        return f"{self.source.helper('add_atomically', word)}((__global {c_type(word)} *){place}, {value});"
