"""Finds a softmax between two matmuls, and makes one launch of the three.

The softmax is taken out of the program, so that the second product reads the scores. Each product then gets its
epilogue as any other does, and the two launches are joined. If they cannot be, the softmax must be put back.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from fusion._plan.memory import Step, buffers_of
from fusion._plan.program import Program, ProgramEntry
from fusion.core.backend import Backend
from fusion.core.dtypes import FLOAT32, FLOAT64, DType, Shape, from_bits
from fusion.core.kernel import WRITES, Access, Attention, Instruction, Launch, Weighting
from fusion.core.layout import Layout, broadcast, covers, merged, reshaped
from fusion.core.operations import PRIMITIVES, Op
from fusion.core.products import Product, ProductKind, sum_dtype
from fusion.core.reducers import Reducer
from fusion.core.sizes import same


class Softmax(NamedTuple):
    """Of the entry `scores`. Its weights are those of the second of `products`, or `quotient` divides the sums."""

    scores: int
    weighting: Weighting
    products: dict[int, Product]
    quotient: int | None


def find_softmaxes(program: Program, backend: Backend) -> list[Softmax]:
    """Those that the back end would rather take together with their products."""
    entries = program.entries
    if not {Op.PRODUCT, Op.EXP} <= {entry.op for entry in entries}:
        return []
    users: defaultdict[int, set[int]] = defaultdict(set, {output: {-1} for output in program.outputs})
    for n, entry in enumerate(entries):
        for arg in entry.args:
            users[arg].add(n)
    ends = [n for n, entry in enumerate(entries) if entry.op in (Op.PRODUCT, Op.DIVIDE)]
    found = filter(None, (_Formula(entries).ending_at(end, users) for end in ends))
    return [each for each in found if backend.takes_attention(*each.products.values())]


def without_softmaxes(program: Program, softmaxes: list[Softmax]) -> Program:
    """Every entry keeps its position, so those that are no longer needed become constants."""
    if not softmaxes:
        return program
    entries = list(program.entries)
    for scores, _, products, quotient in softmaxes:
        for n, product in products.items():
            entries[n] = entries[n]._replace(shape=product.shape, attribute=product)
        second = max(products)
        entries[second] = entries[second]._replace(args=(scores, *entries[second].args[1:]))
        if quotient is not None:
            entries[quotient] = entries[quotient]._replace(op=Op.COPY, args=entries[quotient].args[:1], attribute=None)
    needed = set(program.outputs)
    for n in reversed(range(len(entries))):
        if n in needed:
            needed.update(entries[n].args)
        else:
            entries[n] = ProgramEntry(Op.CONSTANT, (), (), entries[n].dtype, 0)
    return program._replace(entries=tuple(entries))


def joined(steps: list[Step], scores: int, softmax: Softmax, results: Container[int]) -> list[Step] | None:
    """The steps without the buffer `scores`, if one product only writes it and the other only reads it."""
    uses = [n for n, step in enumerate(steps) for buffer in buffers_of(step.launch) if buffer == scores]
    if len(uses) != 2 or scores in results:
        return None
    start, end = uses
    first, second = steps[start].launch, steps[end].launch
    if first.product is None or second.product is None or first.attention or len(_written(first)) != 1:
        return None
    (store,), rows = _written(first), second.product.shape[-2]
    is_in_order = covers(Layout(first.product.shape, store.strides[0], store.offset), second.product.left.layout.size)
    is_alike = same(first.product.shape[-2:], (rows, second.product.left.layout.shape[-1]))
    is_alike &= _is_plain(first.product) and first.product.left.dtype <= sum_dtype(second.product.left.dtype)
    # The scores are now computed later, from memory that must still be as it was.
    changed = {access.buffer for step in steps[start + 1 : end + 1] for access in _written(step.launch)}
    if not (is_in_order and is_alike) or changed.intersection(buffers_of(first)):
        return None
    instructions = list(second.kernel.instructions)
    position = second.kernel.product_position
    instructions[position] = instructions[position]._replace(attribute=ProductKind.ATTENTION)
    launch = dataclasses.replace(
        second,
        kernel=second.kernel._replace(instructions=tuple(instructions)),
        product=second.product._replace(left=second.product.left._replace(buffer=-1)),
        attention=Attention(_unstored(first, instructions[position].dtype), softmax.weighting, _diagonal(first)),
    )
    return [*steps[:start], *steps[start + 1 : end], steps[end]._replace(launch=launch), *steps[end + 1 :]]


def _written(launch: Launch) -> list[Access]:
    return [launch.accesses[step.attribute] for step in launch.kernel.instructions if step.op in WRITES]


def _unstored(launch: Launch, dtype: DType) -> Launch:
    """The launch with a store of this dtype that has no buffer."""
    *steps, store = launch.kernel.instructions
    for wider in (FLOAT32, FLOAT64):
        if store.dtype < wider <= dtype:
            steps.append(Instruction(Op.CAST, wider, store.args))
            store = store._replace(dtype=wider, args=(len(steps) - 1,))
    accesses = list(launch.accesses)
    accesses[store.attribute] = Access(-1, 0, ((0,) * len(launch.extents[0]),))
    kernel = launch.kernel._replace(instructions=(*steps, store))
    return dataclasses.replace(launch, kernel=kernel, accesses=tuple(accesses))


def _diagonal(launch: Launch) -> int | None:
    """If the last step of the scores is to keep those whose column is at most their row plus some number, that."""
    steps = launch.kernel.instructions
    chosen = steps[steps[-1].args[0]]
    if chosen.op != Op.WHERE:
        return None
    condition, _, other = (steps[arg] for arg in chosen.args)
    if other.op != Op.CONSTANT or from_bits(other.attribute, other.dtype) != -math.inf:
        return None
    if condition.op != Op.LESS_EQUAL or any(steps[arg].op != Op.INDEX for arg in condition.args):
        return None
    column, row = (launch.accesses[steps[arg].attribute] for arg in condition.args)
    batch = (0,) * (len(launch.extents[0]) - 2)
    is_triangle = same((column.strides, row.strides), (((*batch, 0, 1),), ((*batch, 1, 0),)))
    return row.offset - column.offset if is_triangle else None


def _is_plain(product: Product) -> bool:
    is_of_floats = product.left.dtype.kind == "f" and product.left.dtype == product.right.dtype
    return product.kind == ProductKind.MATMUL and is_of_floats


def _unfolded(product: Product, shape: Shape) -> Product:
    """A stack of matrices that share their right operand is one tall matrix, along whose rows no mask would step."""
    left, right = product.left, product.right
    if len(product.shape) > 2 or (layout := reshaped(left.layout, (*shape, left.layout.shape[-1]))) is None:
        return product
    return product._replace(
        shape=(*shape, product.shape[-1]),
        left=left._replace(layout=layout),
        right=right._replace(layout=broadcast(right.layout, (*shape[:-1], *right.layout.shape))),
    )


class _Formula:
    """Reads one formula backwards, and notes the entries that are `inside` it."""

    def __init__(self, entries: tuple[ProgramEntry, ...]) -> None:
        self.entries = entries
        self.inside: set[int] = set()
        self.rows = self.keys = 0

    def ending_at(self, end: int, users: dict[int, set[int]]) -> Softmax | None:
        """`end` is the second product, or the division of its sums."""
        entries = self.entries
        quotient = end if entries[end].op == Op.DIVIDE else None
        second = end if quotient is None else self.take(entries[end].args[0], Op.PRODUCT)
        if second is None or not _is_plain(product := entries[second].attribute):
            return None
        weights = entries[second].args[0]
        cleared = None if quotient else self.cleared(weights)
        if (division := quotient or self.take(cleared or weights, Op.DIVIDE)) is None:
            return None
        self.rows, self.keys = math.prod(product.shape[:-1]), product.left.layout.shape[-1]
        powers = self.take(weights if quotient else entries[division].args[0], Op.EXP)
        if powers is None or not covers(product.left.layout, entries[weights].size):
            return None
        terms = self.reduced(entries[division].args[1], Reducer.SUM, product.shape[-1] if quotient else self.keys)
        if terms is None or (summed := self.take(terms, Op.EXP)) is None:
            return None
        scores, is_shifted = self.exponent(powers)
        if (scores, is_shifted) != self.exponent(summed) or (first := self.product_under(scores)) is None:
            return None
        if any(not users[n] <= {*self.inside, end} for n in self.inside):
            return None
        # Rounding is left out only where it is no coarser than that of the exponentials or of the product.
        widest, own = entries[second].dtype, (entries[powers].dtype, product.left.dtype)
        coarsest = min(entries[n].dtype for n in self.inside if entries[n].dtype.kind == "f")
        if coarsest < min(own) or entries[scores].dtype > widest:
            return None
        if not is_shifted and (cleared or own != (widest, widest)):  # it would overflow elsewhere
            return None
        weighting = Weighting.CLEARED if cleared else Weighting.SHIFTED if is_shifted else Weighting.UNSHIFTED
        products = {n: entries[n].attribute for n in (first, second)}
        if (shape := entries[scores].shape)[-1] == self.keys and len(shape) > 2:
            products = {n: _unfolded(each, shape[:-1]) for n, each in products.items()}
        is_alike = same(products[first].shape[-2:], (products[second].shape[-2], self.keys))
        return Softmax(scores, weighting, products, quotient) if is_alike else None

    def uncast(self, n: int) -> tuple[int, list[int]]:
        """The entry that has this one's value but for changes of dtype, and the entries that lead there."""
        path = []
        while (entry := self.entries[n]).op in (Op.COPY, Op.CAST):
            source = self.entries[entry.args[0]]
            if not entry.dtype.kind == source.dtype.kind == "f" or source.size != entry.size:
                break
            path.append(n)
            n = entry.args[0]
        return n, path

    def unrounded(self, n: int) -> tuple[int, list[int]]:
        """As `uncast`, but also past a choice between two roundings of one value."""
        found, path = self.uncast(n)
        if (entry := self.entries[found]).op == Op.WHERE:
            (chosen, first), (other, second) = map(self.uncast, entry.args[1:])
            if chosen == other:
                return chosen, [*path, found, *self.made_of(entry.args[0], chosen), *first, *second]
        return found, path

    def made_of(self, n: int, source: int) -> set[int]:
        """The elementwise work for an entry that comes after `source`."""
        found, pending = set[int](), [n]
        while pending:
            if (n := pending.pop()) > source and n not in found and self.entries[n].op in PRIMITIVES:
                found.add(n)
                pending += self.entries[n].args
        return found

    def take(self, n: int, op: Op) -> int | None:
        """The unrounded entry, if it is of this operation."""
        found, path = self.unrounded(n)
        if self.entries[found].op != op:
            return None
        self.inside.update([found, *path])
        return found

    def cleared(self, n: int) -> int | None:
        """`x`, if the entry is `where(isnan(x), 0, x)`."""
        found, path = self.unrounded(n)
        if self.entries[found].op != Op.WHERE:
            return None
        condition, fill, weights = self.entries[found].args
        tests = self.made_of(condition, weights)
        steps = [self.entries[each] for each in tests if self.entries[each].op != Op.COPY]
        if [(each.op, each.args) for each in steps] != [(Op.NOT_EQUAL, (weights, weights))]:
            return None
        if self.entries[fill].op != Op.CONSTANT or self.entries[fill].attribute:
            return None
        self.inside.update([found, *path, *tests])
        return weights

    def reduced(self, n: int, reducer: Reducer, length: int) -> int | None:
        """The operand, if the entry is such a reduction of each row, repeated `length` times."""
        view = self.take(n, Op.VIEW)
        if view is None or not same(merged(self.entries[view].attribute), Layout((self.rows, length), (1, 0))):
            return None
        if (found := self.take(self.entries[view].args[0], Op.REDUCE)) is None:
            return None
        entry = self.entries[found]
        is_of_rows = entry.attribute.reducer == reducer and entry.size == self.rows
        return entry.args[0] if is_of_rows and math.prod(entry.attribute.shape) == self.keys else None

    def exponent(self, power: int) -> tuple[int, bool]:
        """The scores, and whether the greatest of each row is subtracted from them."""
        (exponent,), before = self.entries[power].args, set(self.inside)
        if (difference := self.take(exponent, Op.SUBTRACT)) is not None:
            scores, shift = self.entries[difference].args
            searched = self.reduced(shift, Reducer.MAX, self.keys)
            if searched is not None and self.unrounded(searched)[0] == self.unrounded(scores)[0]:
                return scores, True
        self.inside = before
        return exponent, False

    def product_under(self, scores: int) -> int | None:
        """The latest product from which elementwise work leads to the scores."""
        pending = {scores}
        while pending:
            pending.remove(n := max(pending))
            entry = self.entries[n]
            if entry.op == Op.PRODUCT:
                return n if _is_plain(entry.attribute) and entry.size == self.rows * self.keys else None
            if entry.op in PRIMITIVES:
                pending.update(entry.args)
        return None
