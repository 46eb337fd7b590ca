"""Which of a region's sizes are run-time values: those that were others when its site last recorded.

The user's code sees a size as a `Varying`, like any number, and operators see it as a `Size`. This goes between them.
"""

import collections
import operator
from collections.abc import Callable, Container, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from fusion._array.array import Array
from fusion._array.varying import Ledger, Varying, number_type, peek
from fusion._jit.obstacles import Experience
from fusion._jit.script import Script
from fusion.core import host
from fusion.core.dtypes import HostArray, Shape
from fusion.core.layout import Layout, by_stride
from fusion.core.sizes import Size, pinned, today, varies

# What is made of integers by these keeps its relation to them, so that `x[i : i + 1]` is known to have one element.
_EXACT = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
_FORMULAS = {function: function for function in _EXACT} | {
    getattr(operator, f"i{function.__name__}"): function for function in _EXACT[:-1]
}


class Foresight(NamedTuple):
    """What the caller of a region knows will vary, so that the first record serves the later calls too."""

    axes: Mapping[int, Container[int]] = {}  # by the ids of arrays
    numbers: Container[int] = ()


foresight: ContextVar[Foresight] = ContextVar("fusion_foresight", default=Foresight())  # noqa: B039


class Sizing:
    """Until `is_on` is set, every size is fixed."""

    def __init__(self, script: Script, experience: Experience) -> None:
        self.script, self.experience = script, experience
        self.is_on = False
        self.layouts: dict[str, Layout] = {}  # of the arrays whose sizes vary, by their variables
        self._visits: collections.Counter[Hashable] = collections.Counter()
        self._variables: dict[Hashable, Any] = {}  # by their histories
        self._origins: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {}  # by the names of numbers
        self._sizes: dict[str, tuple[Any, dict[str, Varying]]] = {}  # likewise: each, and the fixed numbers in it
        self._numbers: dict[int, Varying] = {}  # by the serials of sizes

    @property
    def is_used(self) -> bool:
        return bool(self.script.ledger.variables)

    def _history(self, place: Hashable, value: int, is_foreseen: bool = False) -> Hashable:
        """None if the place has always had this value. Else equal for places that have always had equal ones."""
        self._visits[place] += 1
        place = place, self._visits[place]
        first, trail = self.experience.sizes.get(place, (value, 0))
        first, trail = first if first == value else None, hash((trail, value))
        self.experience.sizes[place] = first, trail
        return (trail, value) if first is None or is_foreseen else None

    def _variable(self, history: Hashable, text: str, value: int) -> Any:
        """The caller must check that the expression has the variable's value, since it may be shared."""
        if history is None:
            return value
        if history not in self._variables:
            self._variables[history] = self.script.ledger.variable(self.script.assign(text), value)
        return self._variables[history]

    def _shape(self, text: str, shape: Shape, foreseen: Container[int] = ()) -> Shape:
        """Extents of 0 and 1 have rules of their own, and stay fixed."""
        histories = [self._history(("extent", len(shape), n), extent, n in foreseen) for n, extent in enumerate(shape)]
        return tuple(
            self._variable(history if extent > 1 else None, f"{text}[{axis}]", extent)
            for axis, (history, extent) in enumerate(zip(histories, shape, strict=True))
        )

    def _layout(self, plain: Layout, shape: Shape, text: str | None) -> Layout:
        """A stride follows from the axis inside it, is fixed, or is a variable. `text` spells one, given its axis."""
        strides, step = list(plain.strides), 1
        for axis in reversed(by_stride(plain)):
            stride = strides[axis]
            is_idle = plain.shape[axis] == 1 and varies(shape)  # such a stride is left over from some other extent
            history = None if text is None else self._history(("stride", len(shape), axis), stride, is_idle)
            if abs(stride) == today(step):
                strides[axis] = step if stride > 0 else -step
            elif text is not None and abs(stride) > 1:
                strides[axis] = self._variable(history, text.format(axis), stride)
            if stride and plain.shape[axis] != 1:
                step = strides[axis] * shape[axis] * (1 if stride > 0 else -1)
        return Layout(shape, tuple(strides), plain.offset)

    def of_ndarray(self, label: str, array: HostArray) -> Layout | None:
        """Its shape and its strides in elements, if any of them vary."""
        if not self.is_on or not _has_layout(array):
            return None
        shape = self._shape(f"{label}.shape", array.shape, foresight.get().axes.get(id(array), ()))
        layout = self._layout(_plain(array), shape, f"{label}.strides[{{}}] // {array.itemsize}")
        return layout if varies(layout) else None

    def of_array(self, label: str, array: Array) -> tuple[Layout, Shape]:
        """Its layout, and the shape of its memory."""
        layout, memory = array._layout, array._node.shape
        if not self.is_on:
            return layout, memory
        foreseen = foresight.get().axes.get(id(array), ())
        shape = self._shape(f"{label}._layout.shape", layout.shape, foreseen)
        offset = self._variable(self._history("offset", layout.offset), f"{label}._layout.offset", layout.offset)
        layout = self._layout(layout, shape, f"{label}._layout.strides[{{}}]")._replace(offset=offset)
        extents = [array.size, *(array.shape[axis] for axis in range(array.ndim) if axis in foreseen)]
        in_memory = [n for n, extent in enumerate(memory) if foreseen and extent in extents]
        return layout, self._shape(f"{label}._storage.node.shape", memory, in_memory)

    def guessed(self, array: HostArray, sizes: list[Any]) -> Layout | None:
        """For the result of a call on these sizes: each extent is taken for the first that has its value."""
        shape = tuple(next((each for each in sizes if today(each) == extent), extent) for extent in array.shape)
        return self._layout(_plain(array), shape, None) if varies(shape) and _has_layout(array) else None

    def derive(self, outcome: Any, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        """Take note of how a number was computed."""
        is_new = type(outcome) is Varying and outcome._name not in self._sizes
        if is_new and self.is_on and all(number_type(each) is int for each in operands) and function in _FORMULAS:
            self._origins.setdefault(outcome._name, (_FORMULAS[function], operands))

    def size(self, number: Varying, place: Hashable) -> Any:
        """An integer as a size, if it is one that varies, or else None. `place` is where it is used."""
        if not self.is_on or not issubclass(number_type(number), int | np.integer):
            return None
        size, fixed = self._worked_out(number, place)
        if type(size) is not Size:
            return None
        for each in fixed.values():
            each._ledger.pin(each)
        return size

    def _worked_out(self, number: Any, place: Hashable) -> tuple[Any, dict[str, Varying]]:
        if type(number) is not Varying:
            return number, {}
        name = number._name
        if name not in self._sizes and name in self._origins:
            function, operands = self._origins[name]
            sizes, fixed = zip(*[self._worked_out(each, place) for each in operands], strict=True)
            self._sizes[name] = function(*sizes), fixed[0] | fixed[-1]
        elif name not in self._sizes:
            value, text = int(peek(number)), name if number_type(number) is int else f"int({name})"
            size = self._variable(self._history(place, value, value in foresight.get().numbers), text, value)
            if type(size) is Size and size.template != name:
                self.script.require(f"{size.template} == {name}")
            self._sizes[name] = size, {} if type(size) is Size else {name: number}
        return self._sizes[name]

    def pin(self, name: str) -> None:
        """The number of this name has been pinned, which simplifies whatever is worked out from its size."""
        size, fixed = self._sizes.get(name, (None, None))
        if not fixed:
            pinned(size)

    def shown(self, ledger: Ledger, value: Any) -> Any:
        """A size, or a tuple of them, as the user's code sees it. Anything else as it is."""

        def number(size: Size) -> Varying:
            if size.serial not in self._numbers:
                name = self.script.assign(self.script.name(size))
                self._numbers[size.serial], self._sizes[name] = Varying(ledger, name, size.today), (size, {})
            return self._numbers[size.serial]

        if not self.is_used:
            return value
        if type(value) is tuple and Size in map(type, value):
            return tuple(number(each) if type(each) is Size else each for each in value)
        return number(value) if type(value) is Size else value


def _has_layout(array: HostArray) -> bool:
    return bool(array.itemsize) and host.is_addressable(array)


def _plain(array: HostArray) -> Layout:
    return Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))
