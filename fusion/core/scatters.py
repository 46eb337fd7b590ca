"""What both back ends do alike with a launch that writes at indices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fusion.core.dtypes import FLOAT16, FLOAT32, DType, Shape, part_of
from fusion.core.kernel import ACCESSES, WRITES, Access, Instruction, Kernel, Launch, needed_for
from fusion.core.layout import Layout, merge_axes
from fusion.core.operations import Op, Scattering
from fusion.core.reducers import Reducer, identity

V = TypeVar("V")

# The primitives by which a scatter may combine, and the kinds of dtype that each takes.
COMBINERS = {
    **dict.fromkeys((Op.ADD, Op.MULTIPLY, Op.MINIMUM, Op.MAXIMUM), "iuf"),
    **dict.fromkeys((Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR), "biu"),
}


def combined(apply: Callable[..., V], combiner: Op, dtype: DType, old: V, new: V) -> V:
    """`apply(op, dtype, *operands)` writes a primitive whose result has that dtype."""
    if dtype != FLOAT16:
        return apply(combiner, dtype, old, new)
    wide = apply(combiner, FLOAT32, apply(Op.CAST, FLOAT32, old), apply(Op.CAST, FLOAT32, new))
    return apply(Op.CAST, FLOAT16, wide)


def neutral(combiner: Op, dtype: DType) -> Any:
    """The value that leaves any element as it is, even -0.0."""
    if combiner in (Op.MINIMUM, Op.MAXIMUM):
        return identity(Reducer.MIN if combiner == Op.MINIMUM else Reducer.MAX, dtype)
    return np.array({Op.ADD: -0.0, Op.MULTIPLY: 1, Op.BITWISE_AND: -1}.get(combiner, 0)).astype(dtype)[()]


class ScatterLaunch:
    """A launch with a scatter, taken apart. `value` and `offset` are the positions of the scatter's operands."""

    def __init__(self, launch: Launch) -> None:
        assert launch.scattering is not None
        self.launch = launch
        self.scattering: Scattering = launch.scattering
        self.combiner, self.span = self.scattering.combiner, self.scattering.span
        self.instructions = steps = launch.kernel.instructions
        self.position = next(n for n, step in enumerate(steps) if step.op == Op.SCATTER)
        _, self.dtype, (self.value, self.offset), self.number, _ = steps[self.position]
        self.access: Access = launch.accesses[self.number]
        self.extents, self.strides = launch.extents[0], self.access.strides[0]

    @property
    def may_regroup(self) -> bool:
        """Whether the values for an element may be combined with each other first.

        A product of floats would overflow elsewhere than NumPy's, and a sum of float16 would stop growing elsewhere.
        """
        is_ordered = self.combiner == Op.MULTIPLY or (self.combiner == Op.ADD and self.dtype == FLOAT16)
        return self.combiner is not None and not (is_ordered and self.dtype.kind == "f")

    @property
    def ordered_axes(self) -> list[int]:
        """Those along which two writes may meet."""
        return [axis for axis, stride in enumerate(self.strides) if stride == 0 and self.extents[axis] != 1]

    def reach(self) -> tuple[int, int]:
        """The lowest address that may be written, and how many follow from there."""
        lowest, highest = Layout(self.extents, self.strides, self.access.offset).bounds()
        return lowest, highest + self.span - lowest

    def axes_of(self, n: int) -> set[int]:
        """Those along which the value of an instruction varies."""
        steps = (self.instructions[each] for each in needed_for(self.instructions, [n]))
        accesses = [self.launch.accesses[step.attribute] for step in steps if step.op in ACCESSES]
        return {axis for access in accesses for axis, stride in enumerate(access.strides[0]) if stride}

    def staging(self, stores: Sequence[tuple[int, Access]], axes: Sequence[int] | None = None) -> Launch:
        """A map that stores these instructions in place of the scatter; with `axes`, along those alone, and without
        the kernel's other writes."""
        steps = [
            Instruction(Op.CONSTANT, part_of(step.dtype), (), 0)
            if step.op == Op.SCATTER or (axes is not None and step.op in WRITES)
            else step
            for step in self.instructions
        ]
        first = len(self.launch.accesses)
        steps += [Instruction(Op.STORE, steps[n].dtype, (n,), first + k) for k, (n, _) in enumerate(stores)]
        accesses = (*self.launch.accesses, *(access for _, access in stores))
        extents = tuple(extent if axes is None or n in axes else 1 for n, extent in enumerate(self.extents))
        return merged_map(Kernel(tuple(steps)), extents, accesses, self.launch.scalars)

    def of_stored(self, extents: Shape, value: Access, offset: Access | None, target: Access) -> Launch:
        """The same kind of scatter, of values and offsets that lie in memory. Without the latter, they are all 0."""
        dtype = self.instructions[self.offset].dtype
        steps = (
            Instruction(Op.LOAD, self.dtype, (), 0),
            Instruction(Op.CONSTANT, dtype, (), 0) if offset is None else Instruction(Op.LOAD, dtype, (), 2),
            Instruction(Op.SCATTER, self.dtype, (0, 1), 1),
        )
        launch = merged_map(Kernel(steps), extents, (value, target) if offset is None else (value, target, offset))
        return dataclasses.replace(launch, scattering=self.scattering)


def merged_map(kernel: Kernel, extents: Shape, accesses: Sequence[Access], scalars: tuple[int, ...] = ()) -> Launch:
    """A launch without inner loops, on as few axes as the accesses allow."""
    shape, rows = merge_axes(extents, [access.strides[0] for access in accesses])
    merged = tuple(access._replace(strides=(row,)) for access, row in zip(accesses, rows, strict=True))
    return Launch(kernel, (shape,), merged, scalars)
