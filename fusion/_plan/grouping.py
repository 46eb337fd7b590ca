"""Decides which nodes share a kernel, in one walk from the outputs to the inputs.

Each node is reached after all its users, so it knows every group that needs it and at which map. It is either
computed in all those places, or stored. A stored node goes into a group that runs no later than any of its users, so
the groups run in the reverse of the order in which they were made.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

from fusion._plan import costs
from fusion._plan.group import Group, Use, Value
from fusion._plan.program import Program, ProgramEntry
from fusion._plan.space import Map, Space
from fusion.core.dtypes import Shape
from fusion.core.layout import Layout, are_disjoint, contiguous
from fusion.core.operations import IN_MEMORY, NUMBERS, Op
from fusion.core.reducers import ORDERED, is_rounded
from fusion.core.sizes import Keys, least, most, same, varies

_FREE = (Op.SCALAR, Op.CONSTANT, Op.IOTA)
# Operations whose first operands must lie in memory: how many, and the reason that `explain` gives for it.
_NEEDS_MEMORY = {
    Op.UPDATE: (1, "part of the value is overwritten next"),
    Op.SCATTER: (1, "the value is written to at indices next"),
    Op.SORT: (1, "the value is sorted next"),
    Op.FFT: (1, "the value is transformed next"),
    Op.GATHER: (1, "the value is indexed by an array"),
    Op.LOOKUP: (1, "the value is a table"),
}
_APART = -1  # in place of a product, in the kind of a group that no unrelated value joins

Place = tuple[Group, Map]
Places = list[tuple[Place, list[Use]]]


def group_nodes(program: Program, alone: dict[int, str], terms: costs.Terms) -> list[Group]:
    """The kernels of a program, in the order in which they run. Products that are `alone` get no epilogue."""
    grouping = _Grouping(program, alone, terms)
    for node in reversed(range(len(program.entries))):
        grouping.visit(node)
    return grouping.groups[::-1]


def _needs_memory(entry: ProgramEntry) -> tuple[int, str]:
    if entry.op == Op.PRODUCT:
        return len(entry.attribute.operands), "the value is an operand of a matmul or a convolution"
    return _NEEDS_MEMORY.get(entry.op, (0, ""))


def _places(uses: list[Use]) -> Places:
    """Each place once, with the uses there."""
    key, found = Keys(), dict[Hashable, tuple[Place, list[Use]]]()
    for use in uses:
        if use.map is not None:
            group, map = use.group, use.group.space.current(use.map)
            found.setdefault((group, key(map, group)), ((group, map), []))[1].append(use)
    return list(found.values())


class _Grouping:
    def __init__(self, program: Program, alone: dict[int, str], terms: costs.Terms) -> None:
        self.entries = program.entries
        self.terms = terms
        self.alone = alone
        self.must_store: dict[int, str] = {}
        for entry in self.entries:
            count, reason = _needs_memory(entry)
            self.must_store.update(dict.fromkeys(entry.args[:count], reason))
        self.must_store |= dict.fromkeys(program.outputs, "the value is a result") | alone
        self.estimates = costs.estimate(program, set(self.must_store))
        self.uses: defaultdict[int, list[Use]] = defaultdict(list)
        self.groups: list[Group] = []
        self.is_sized = varies(self.entries)
        self.newest: dict[tuple[Shape, int], Group] = {}  # of each kind, unless sizes vary
        self.key = Keys()
        # For the base of an update: the update's group, and what that group writes to the same memory.
        self.overwritten: dict[int, tuple[Group, list[Layout]]] = {}

    def visit(self, node: int) -> None:
        entry = self.entries[node]
        uses = self.uses.pop(node, [])
        if entry.op in (Op.VIEW, Op.GATHER) and self.must_precede_scatter(entry, uses):
            self.must_store.setdefault(node, "the array that the value is read from is written to at indices next")
        if entry.op == Op.VIEW and node not in self.must_store:
            uses = [use for use in uses if not self.pass_through(node, use)]
            if not uses:
                return
        places = _places(uses)
        if entry.op == Op.UPDATE:
            self.store_update(node, uses)
        elif entry.op == Op.PLACE:
            self.store_placed(node, uses)
        elif entry.op == Op.SCATTER:
            self.store_scatter(node)
        elif entry.op in (Op.SORT, Op.FFT):
            group = self.new_group(((), _APART), f"the value is {'sorted' if entry.op == Op.SORT else 'transformed'}")
            group.apart = node
            self.want(entry.args[0], Use(group, None))
        elif entry.op not in IN_MEMORY:
            if reason := self.must_store.get(node) or self.reason_to_store(node, places):
                self.store(node, reason, uses, places)
            else:
                for place, wanting in places:
                    self.compute(node, place, wanting)
                return
        for (group, map), wanting in places:
            self.add_value(group, Value(node, map, loaded=True), wanting)

    def operand(self, node: int, use: Use) -> Hashable:
        return node, self.key(use.map, (node, use.group))

    def want(self, node: int, use: Use) -> Use:
        entry = self.entries[node]
        if entry.size == 1 and use.map is not None:
            use.map = Map()
        if entry.op not in NUMBERS:
            use.group.operands.add(self.operand(node, use))
        elif entry.op == Op.SCALAR:
            use.group.scalars.add(node)
        self.uses[node].append(use)
        return use

    def pass_through(self, node: int, use: Use) -> bool:
        """Hand a use of a view on to the view's source, if strides can express it."""
        entry = self.entries[node]
        assert use.map is not None
        map = use.group.space.through(entry.attribute, use.map)
        if map is not None:
            use.group.operands.discard(self.operand(node, use))
            use.map = map
            self.want(entry.args[0], use)
        return map is not None

    def reason_to_store(self, node: int, places: Places) -> str | None:
        """Every condition that ends a kernel is here or in `refusal`."""
        entry = self.entries[node]
        if entry.op in _FREE:
            return None
        if entry.op == Op.VIEW:
            return "strides cannot express a reshape of the value"
        reduced = any(use.reduced for _, wanting in places for use in wanting)
        times = len(places)
        if times > 1 and entry.size > 1:  # places that share the elements out between them cost no more than one
            evaluations = sum(group.space.evaluations(map) for (group, map), _ in places)
            times = least(times, -(-evaluations // entry.size))
        if times > 1 and not costs.worth_duplicating(self.estimates[node], entry.size, times, reduced):
            is_stage = self.terms.is_host and len({group for (group, _), _ in places}) == 1
            if not is_stage or not costs.beats_memory(self.estimates[node], entry.size, times):
                return "the value is costly and is needed in several places"
        if entry.op in (Op.REDUCE, Op.SCAN) and len({group for (group, _), _ in places}) < len(places):
            return f"the {'scan' if entry.op == Op.SCAN else 'reduction'} is needed at several positions"
        return next(filter(None, (self.refusal(node, place, wanting) for place, wanting in places)), None)

    def refusal(self, node: int, place: Place, wanting: list[Use]) -> str | None:
        """Why the node cannot be computed at this place. May turn the group into one that works row by row."""
        entry, estimate = self.entries[node], self.estimates[node]
        group, space = place[0], place[0].space
        map = space.current(place[1])
        if not group.has_room():
            return "the next kernel is full"
        if entry.op == Op.VIEW or (entry.op == Op.GATHER and space.through(entry.attribute, map) is None):
            return "strides cannot express a reshape of the value"
        map = space.current(map)
        if group.scatters and (estimate.run or estimate.product or entry.op == Op.SCAN):
            return "the next kernel writes at indices"
        if entry.op == Op.SCAN:
            return self.refusal_to_scan(node, group, map, wanting)
        if group.serial and estimate.cost > costs.MOST_BESIDE_SERIAL_SCAN and not self.estimates[node].run:
            return "the value is costly, and the scan that follows cannot be shared among threads"
        if estimate.run and group.product is not None:
            return "a reduction cannot be the epilogue of a matmul or a convolution"
        if estimate.product and not estimate.run and (reason := self.refusal_of_product(node, group, map)):
            return reason
        idle = space.idle_axes(map)
        if idle and len(space.loops) == 1 and space.count(idle) == estimate.run:
            across = idle[-1] != space.loops[0][-1]
            rows = space.count(space.loops[0]) // estimate.run
            if not costs.starves_device(rows, estimate.run, across, self.terms.is_host):
                space.make_rows(idle)
        repeated = bool(space.idle_axes(map)) or space.evaluations(map) > entry.size
        if repeated and estimate.run:
            return "the whole of a reduction is needed before the next step"
        if repeated and map.terms and not costs.cheap_to_repeat(estimate):
            return "the value is costly and is broadcast"
        return self.refusal_to_reduce(node, group, map, wanting) if entry.op == Op.REDUCE else None

    def refusal_of_product(self, node: int, group: Group, map: Map) -> str | None:
        """For a product, or a step of its epilogue."""
        if node in self.alone:
            return self.alone[node]
        if group.product is not None or len(group.space.loops) > 1:
            return "the next kernel has a reduction, a matmul or a convolution of its own"
        if group.places:
            return "elements of the value are selected next"
        if not group.space.visits_once(map, self.entries[node].size):
            return "part of the value is used, or it is broadcast"
        return None

    def refusal_to_reduce(self, node: int, group: Group, map: Map, wanting: list[Use]) -> str | None:
        space, estimate = group.space, self.estimates[node]
        parent = space.loop_of(map)
        if group.scans and (parent or group.long_scan or space.count(space.loops[1]) != estimate.run):
            return "the next kernel has a scan"
        if estimate.line and (parent or any(space.count(axes) != estimate.run for axes in space.loops[1:])):
            return "the reduction shares a kernel with the scan before it"
        if len(space.chain(parent)) > costs.MAX_LOOP_DEPTH:
            return "reductions are nested too deeply"
        if parent and costs.walks_long_columns(estimate, self.entries[node].size):
            return "a reduction down long columns would be slow inside another"
        if self.entries[node].attribute.reducer in ORDERED or (group.ordered and parent == 0):
            longest = most(estimate.run, *(space.count(axes) for axes in space.loops[1:] if parent == 0))
            if len(space.loops) > 1 and longest > costs.LONGEST_ORDERED:
                return "a product is taken in order, which would hold up a long reduction"
        if parent == 0 and len(space.loops) > 1 and (group.split or self.needs_split(node, group)):
            alongside = group.split and space.count(space.loops[1]) == estimate.run
            if not alongside or any(use.reduced for use in wanting):
                return "a long reduction is shared among all threads"
        return None

    def refusal_to_scan(self, node: int, group: Group, map: Map, wanting: list[Use]) -> str | None:
        entry, space = self.entries[node], group.space
        axes = space.axes_along(entry.attribute.length, entry.attribute.step, entry.size, map)
        map = space.current(map)
        if axes is None or space.idle_axes(map) or space.evaluations(map) > entry.size:
            return "the scan is not read whole and in its order"
        if group.product is not None or space.loops[1:] not in ([], [axes]):
            return "the next kernel has a reduction, a scan or a product of its own"
        is_long, is_serial = self.scan_kind(entry, space.evaluations(map))
        follows = len(space.loops) > 1 and (not group.long_scan or any(use.reduced for use in wanting))
        if group.split or (is_long and follows):
            return "a long scan is shared among all threads"
        if is_serial and not group.serial and group.cost > costs.MOST_BESIDE_SERIAL_SCAN:
            return "the scan cannot be shared among threads, and the work that follows is costly"
        return None

    def scan_kind(self, entry: ProgramEntry, elements: int) -> tuple[bool, bool]:
        """Whether a scan is long, and whether it may be taken in order all the same."""
        reducer, length, step = entry.attribute
        is_long = costs.is_long_scan(elements // length, length, step > 1)
        return is_long, is_long and is_rounded(reducer, entry.dtype)

    def needs_split(self, node: int, group: Group) -> bool:
        estimate = self.estimates[node]
        return costs.starves_device(
            group.space.count(group.space.loops[0]), estimate.run, estimate.across, self.terms.is_host
        )

    def add_value(self, group: Group, value: Value, wanting: list[Use]) -> None:
        group.values.append(value)
        for use in wanting:
            use.value = value

    def compute(self, node: int, place: Place, wanting: list[Use]) -> None:
        entry = self.entries[node]
        group, space = place[0], place[0].space
        value = Value(node, space.current(place[1]))
        map, reduced = value.map, any(use.reduced for use in wanting)
        if entry.op not in _FREE:
            group.cost += costs.own_cost(entry)
            group.operands.difference_update(self.operand(node, use) for use in wanting)
        if entry.op == Op.REDUCE:
            value.loop = self.loop_for(entry, space, space.loop_of(map))
            group.split |= space.parents[value.loop] == 0 and self.needs_split(node, group)
            group.ordered |= space.parents[value.loop] == 0 and entry.attribute.reducer in ORDERED
            map, reduced = space.within_runs(map, value.loop), True
        elif entry.op == Op.SCAN:
            if len(space.loops) == 1:
                axes = space.axes_along(entry.attribute.length, entry.attribute.step, entry.size, map)
                assert axes is not None
                space.make_rows(axes)
            group.long_scan, is_serial = self.scan_kind(entry, space.evaluations(space.current(map)))
            group.scans, group.serial, value.loop, reduced = True, group.serial or is_serial, 1, True
        elif entry.op == Op.PRODUCT:
            group.product = node
        elif entry.op in (Op.VIEW, Op.GATHER, Op.PLACE):
            value.address = space.through(entry.attribute, map)
            assert value.address is not None
            map = value.address if entry.op == Op.VIEW else map
        for position, arg in enumerate(entry.args):
            whole = position < _needs_memory(entry)[0]
            value.operands.append(self.want(arg, Use(group, None if whole else map, reduced)))
        self.add_value(group, value, wanting)

    def loop_for(self, entry: ProgramEntry, space: Space, parent: int) -> int:
        """Reductions of one length share a loop, so that they share their operands too."""
        shape = entry.attribute.shape
        for loop, axes in enumerate(space.loops):
            if space.parents[loop] == parent and space.count(axes) == math.prod(shape):
                return loop
        return space.add_loop(shape, parent)

    def store(self, node: int, reason: str, uses: list[Use], places: Places) -> None:
        """Compute the node in one group and store it. The place that was served directly leaves `places`."""
        entry = self.entries[node]
        if entry.size == 0:
            return
        barrier = self.overwritten[node][0].number if node in self.overwritten else -1
        barrier = max([barrier, self.scatter_over(entry), *(use.group.number for use in uses if use.map is None)])
        first = max((group.number for (group, _), _ in places), default=-1)
        there = [n for n, ((group, _), _) in enumerate(places) if group.number == first]
        if first > barrier and len(there) == 1 and self.can_store(node, *places[there[0]]):
            place, wanting = places.pop(there[0])
        else:
            wanting = []
            kind = entry.shape, self.estimates[node].product
            group = self.open_group(kind, max(barrier, first))
            if group is None or not self.can_store(node, (group, group.space.identity), []):
                group = self.new_group(kind, reason)
            place = (group, group.space.identity)
        wanting.append(Use(place[0], place[1]))
        place[0].stores.append((node, wanting[-1], place[1]))
        self.compute(node, place, wanting)

    def can_store(self, node: int, place: Place, wanting: list[Use]) -> bool:
        if self.refusal(node, place, wanting):
            return False
        group, space = place[0], place[0].space
        map = space.current(place[1])
        return space.visits_once(map, self.entries[node].size) and not (group.split and space.loop_of(map))

    def store_update(self, node: int, uses: list[Use]) -> None:
        entry = self.entries[node]
        layout: Layout = entry.attribute
        barrier = max((use.group.number for use in uses), default=-1)
        beside: list[Layout] = []
        if node in self.overwritten:
            successor, written = self.overwritten[node]
            # Pieces of one array, as in `stack`, can be written side by side if nobody reads in between.
            together = not uses and all(are_disjoint(layout, other) for other in written)
            barrier = max(barrier, successor.number - together)
        kind = layout.shape, self.estimates[entry.args[1]].product
        # Opposite edges of a grid lie in different tiles.
        is_edge = self.terms.tiles and not kind[1] and costs.is_edge(layout.size, entry.size)
        group = None if is_edge else self.open_group(kind, barrier)
        address = None if group is None else group.space.through(layout, group.space.identity)
        if group is None or address is None:
            group = self.new_group((kind[0], _APART) if is_edge else kind, "the value is written into an array")
            address = group.space.through(layout, group.space.identity)
            assert address is not None
        elif node in self.overwritten and group is successor:
            beside = written
        group.stores.append((node, self.want(entry.args[1], Use(group, group.space.identity)), address))
        self.overwritten[entry.args[0]] = (group, [*beside, layout])

    def store_placed(self, node: int, uses: list[Use]) -> None:
        layout: Layout = self.entries[node].attribute
        barrier = self.overwritten[node][0].number if node in self.overwritten else -1
        kind = layout.shape, 0
        barrier = max([barrier, self.scatter_over(self.entries[node]), *(use.group.number for use in uses)])
        group = self.open_group(kind, barrier)
        is_plain = group is not None and not group.serial and (group.scans or len(group.space.loops) == 1)
        if group is None or not is_plain or group.space.through(layout, group.space.identity) is None:
            group = self.new_group(kind, "the length of a selection depends on the data")
        group.places = True
        group.operands.add(node)
        self.compute(node, (group, group.space.identity), [])

    def store_scatter(self, node: int) -> None:
        entry = self.entries[node]
        base, *operands = entry.args
        layout: Layout = entry.attribute.layout
        group = self.new_group((layout.shape, _APART), "the value is written at indices")
        group.scatters = True
        address = group.space.through(layout, group.space.identity)
        assert address is not None
        uses = [self.want(operand, Use(group, group.space.identity)) for operand in operands]
        group.values.append(Value(node, group.space.identity, operands=uses, address=address))
        self.overwritten[base] = (group, [contiguous((entry.size,))])

    def scatter_over(self, entry: ProgramEntry) -> int:
        """The number of the first group to run that scatters into an operand, or -1."""
        groups = (self.overwritten[arg][0] for arg in entry.args if arg in self.overwritten)
        return max((group.number for group in groups if group.scatters), default=-1)

    def must_precede_scatter(self, entry: ProgramEntry, uses: list[Use]) -> bool:
        """Whether to put a few elements aside. Otherwise their whole source is copied, if it is read too late."""
        scatter = self.scatter_over(entry)
        return any(use.group.number <= scatter for use in uses) and 2 * entry.size <= self.entries[entry.args[0]].size

    def open_group(self, kind: tuple[Shape, int], barrier: int) -> Group | None:
        """The group that an unrelated value may join: the newest of its kind, if that was made after `barrier`."""
        if self.is_sized:
            group = next((each for each in reversed(self.groups[barrier + 1 :]) if same(each.kind, kind)), None)
        else:
            group = self.newest.get(kind)
        is_open = group is not None and group.number > barrier and group.product is None and group.has_room(0.75)
        return group if is_open else None

    def new_group(self, kind: tuple[Shape, int], reason: str) -> Group:
        group = Group(len(self.groups), kind, Space(kind[0]), reason, self.terms)
        if not self.is_sized:
            self.newest[kind] = group
        self.groups.append(group)
        return group
