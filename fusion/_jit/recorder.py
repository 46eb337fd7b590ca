"""Records a region's operations on arrays, and estimates what they would have cost NumPy."""

import bisect
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import map_leaves
from fusion._array.registry import TAKING_SIZES, attempt, name_of
from fusion._array.storage import Storage
from fusion._array.trace import Unfused
from fusion._array.varying import Varying, number_type
from fusion._jit import costs, purity
from fusion._jit.aliasing import Neighbours, overlap
from fusion._jit.assuming import Assumptions
from fusion._jit.hosting import Host
from fusion._jit.obstacles import Cause, Experience
from fusion._jit.reader import Reader, RecordingOptions
from fusion._jit.residence import MOST_ON_HOST
from fusion._jit.script import Script
from fusion._jit.tape import Tape
from fusion._jit.values import ARITHMETIC, COMPARISONS, IN_PLACE, Ref, Sort, actual, flattened, is_ref
from fusion._run.devices import Placement
from fusion.core import graph
from fusion.core.layout import is_injective
from fusion.core.operations import Op
from fusion.core.sizes import Size, today

_OPERATORS = frozenset({*ARITHMETIC, *COMPARISONS, *IN_PLACE})
# For these an integer is data. For any other function it may be a size, an axis or an index, and is pinned.
_WRITE_AT_INDICES = ("at", "put", "put_along_axis")
_TAKE_INTEGERS = ("where", "clip", "fill", "clamp", "percentile", "partition", "argpartition", *_WRITE_AT_INDICES)
_FILLING, _FILL_VALUE = ("full", "full_like"), (1, "fill_value")
# Like arithmetic, these give a plain array in the machine's byte order whatever they are given.
_GIVE_PLAIN_ARRAYS = ("where", "clip", "reduce", "sum", "prod", "mean", "var", "std", "min", "max", "any", "all")
_BASIC_INDICES = int | np.integer | slice | types.EllipsisType | None
_MOST_WORK = 20_000
_MOST_STRIDED = 1 << 12  # elements, each in a line of its own, that stay in the second cache
_MOST_COPIED = 1 << 16  # elements of an array that is sent or packed whole, though only a slice of it is used


class ArrayRecorder(Reader):
    """Implements `Recorder`."""

    def __init__(self, script: Script, options: RecordingOptions, experience: Experience) -> None:
        super().__init__(script, options, experience)
        self.host = Host(self)
        self.assumptions = Assumptions(self)
        self.most_work: float = _MOST_WORK
        self.numpy_time = 0.0  # of the work that has become kernels
        self.numpy_growth = 0  # how many elements more than today that work has, if sizes vary
        self.largest = 0  # the size of the largest array that such work has met
        self.element_accesses = self.array_operations = 0
        self.planes: set[Hashable] = set()  # the slices at an index that have been assigned to
        self.strided_writes = 0  # to large ones among those, which take one element of each cache line
        self._nested = False
        self._used = Neighbours()  # the caller's arrays that operations were given
        self._written = Neighbours()
        self._serials: list[int] = []  # of the first node of each operation
        self._lines: list[tuple[str, int] | None] = []

    @property
    def recording(self) -> Tape:
        return self.tape

    @property
    def placement(self) -> Placement:
        return self.options.placement

    @property
    def relaxed(self) -> bool:
        return self.options.relaxed

    def release(self) -> None:
        self.assumptions.release()
        super().release()

    def count(self, size: int) -> None:
        self.work += 1
        self.numpy_time += today(size) * costs.NUMPY_ELEMENT
        self.numpy_growth += size - today(size)
        self.largest = max(self.largest, today(size))

    def guess(self, guard: graph.Node, reason: str) -> None:
        if self.position in self.experience.barred:
            self.give_up(reason)
        self.tape.guesses[guard] = self.position

    def lines_of(self, serials: list[int]) -> list[tuple[str, int]]:
        """The user's lines that made these nodes."""
        found = (self._lines[n - 1] for serial in serials if (n := bisect.bisect(self._serials, serial)))
        return sorted({line for line in found if line is not None})

    def operate(self, implementation: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._nested:
            return self._fused_or_on_host(implementation, function, args, kwargs)
        is_element = False
        if self.sizing.is_used:  # a function without source sees sizes as they are
            args = tuple(map(self.shown, args))
        if function in (operator.getitem, operator.setitem):
            array, index = args[0], self.opened(args[1])
            is_element = self._is_element(array, index)
            self.element_accesses += is_element
            moved = self._indexed_before_steps(array, index, is_element, writes=function is operator.setitem)
            if moved is not None and function is operator.getitem:
                return moved
            args = args if moved is None else (moved[0], moved[1], args[2])
        args, kwargs = self.lower(tuple(args)), self.lower(kwargs)
        is_arithmetic = function in _OPERATORS or isinstance(function, np.ufunc)
        name = name_of(function).rpartition(".")[2]
        if function is operator.setitem:
            args = args[0], self._as_index(args[1]), args[2]
        elif function is operator.getitem and implementation is not None:
            args = args[0], self._as_index(args[1])
        elif not is_arithmetic and implementation is not None and name not in _TAKE_INTEGERS:
            convert = self.as_size if implementation in TAKING_SIZES else self.pin
            args, kwargs = _with_integers(convert, args, kwargs, _FILL_VALUE if name in _FILLING else ())
        leaves = flattened((args, kwargs))
        arrays = [each for each in leaves if issubclass(type(each), Array)]
        if any(is_ref(each, Sort.DATA) for each in leaves):
            dtype = next(each.target_.dtype for each in leaves if is_ref(each, Sort.DATA))
            implementation = _refusing(f"there are no kernels for {dtype} data")
        elif name == "view" and len(leaves) > 1 and any(map(self._is_rearranged, arrays)):
            implementation = _refusing("the bytes of an array are looked at, of which kernels get a converted copy")
        before, steps = (self.numpy_time, self.numpy_growth), len(self.tape.steps)
        self._serials.append(graph.empty((), np.dtype(bool)).serial)
        self._lines.append(self.line)
        self._nested = True
        try:
            outcome = self._fused_or_on_host(implementation, function, args, kwargs)
        finally:
            self._nested = False
        self._estimate(function, is_element, arrays, before, steps)
        self._check_order()
        if function is operator.setitem and not is_element and type(args[0]) is Array:
            self._note_plane(args[0], args[1] if type(args[1]) is tuple else (args[1],))
        if function is operator.setitem or function is np.copyto:
            self._check_copy(arrays)
        self._check_aliasing(arrays)
        if self.work > self.most_work:
            self.give_up("the work is too long to keep one record of", cause=Cause.ORDER)
        gives_plain = is_arithmetic or name in _GIVE_PLAIN_ARRAYS or purity.package_of(function) == "fusion"
        if not gives_plain and any(id(each) in self.odd for each in arrays):
            outcome = map_leaves(self._as_odd, outcome)
        return self.shown(outcome)

    def _as_index(self, index: Any) -> Any:
        return tuple(map(self.as_size, index)) if type(index) is tuple else self.as_size(index)

    def _fused_or_on_host(self, implementation: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outcome = attempt(implementation, function, args, kwargs)
        numbers = [each for each in (*args, *kwargs.values()) if type(each) is Varying]
        if type(outcome) is Unfused and implementation is not None and numbers and self.variety(numbers) == 1:
            outcome = attempt(implementation, function, *map_leaves(self.pin, (tuple(args), kwargs)))
        if type(outcome) is not Unfused:
            return outcome
        if function is operator.setitem or function in IN_PLACE:
            self.give_up(str(outcome))
        if self.sizing.is_used and implementation in TAKING_SIZES:
            args, kwargs = _with_integers(self.pin, args, kwargs)
        return self.host.call(function, args, kwargs, str(outcome))

    def _estimate(
        self, function: Any, is_element: bool, arrays: list[Array], before: tuple[float, int], steps: int
    ) -> None:
        """`before` is what the estimate and its growth were before the operation made its arrays."""
        sizes = [each._layout.size for each in arrays if type(each) is Array]
        if function is operator.setitem or name_of(function).rpartition(".")[2] in _WRITE_AT_INDICES:
            sizes = [self.tape.last_write]
        elif function is operator.getitem and sizes[1:]:
            del sizes[0]  # only what the indices pick is read
        if is_element or (self.numpy_time == before[0] and function is not operator.setitem and not self.tape.changed):
            self.work += 1 / 4
            if steps == len(self.tape.steps):
                self.numpy_time += costs.NUMPY_VIEW
            return
        largest = max(sizes, key=today, default=0)
        size = today(largest)
        self.array_operations += size > 1
        self.largest = max(self.largest, size)
        if (time := before[0] + size * costs.NUMPY_ELEMENT) > self.numpy_time:
            self.numpy_time, self.numpy_growth = time, before[1] + largest - size
        is_quick = function in _OPERATORS or function is operator.setitem or isinstance(function, np.ufunc)
        overhead = costs.NUMPY_UFUNC if is_quick else costs.NUMPY_FUNCTION
        self.numpy_time += costs.NUMPY_VIEW if size == 1 else overhead

    def _note_plane(self, array: Array, items: tuple[Any, ...]) -> None:
        picks = [today(item) if type(item) in (int, Size) else None for item in items]
        if any(each is not None for each in picks):
            self.planes.add((array._storage, *picks))
            is_last = picks[-1] is not None and (len(items) == array.ndim or any(item is ... for item in items))
            self.strided_writes += is_last and today(self.tape.last_write) > _MOST_STRIDED

    def _check_order(self) -> None:
        new = [node for node in self.tape.guards if node.serial > self._serials[-1]]
        if new and self.tape.follows_write(new):
            self.give_up("an index that may be out of bounds comes after a write", cause=Cause.ORDER)

    def _check_copy(self, arrays: list[Array]) -> None:
        """NumPy may assign a vector to another that it overlaps without a copy, and so read what it has written."""
        given = [each for each in arrays if type(each) is Array and each._storage in self.given]
        if given and given[0] is arrays[0] and given[0]._node.op == Op.SCATTER:
            return  # at indices it does copy
        if any(x.ndim and x.size == x.shape[-1] and self._overlap(given[0]._storage, x._storage) for x in given[1:]):
            self.give_up("a vector is assigned to another array that shares its memory")

    def _check_aliasing(self, arrays: list[Array]) -> None:
        """Each input has a storage of its own, so one that is written to must share no memory with another.

        The other is read from a copy, if that was done before the write.
        """
        used = {x._storage: None for x in arrays if type(x) is Array and x._storage in self.given}
        written = {storage: None for storage in self.tape.changed if storage not in self._written.members}
        self.tape.changed.clear()
        inputs, copied = self.tape.inputs, self.tape.copied
        if not all(is_injective(inputs[storage].layout) for storage in written):
            self.give_up("an array that overlaps itself is written to")
        fresh = [each for each in used if each not in self._used.members or inputs[each].slot in copied]
        if any(self._overlap(storage, other) for storage in fresh for other in self._written.near(self.given[storage])):
            self.give_up("an array is read after a write to another that shares its memory", cause=Cause.ORDER)
        for known, new in ((self._used, used), (self._written, written)):
            for storage in new:
                known.add(storage, self.given[storage])
        self.has_written = bool(self._written.members)
        for storage, other in [(x, y) for x in written for y in self._used.near(self.given[x]) if self._overlap(x, y)]:
            if other in self._written.members or inputs[other].form == "array":
                self.give_up("an array is written to that shares memory with another", cause=Cause.ORDER)
            copied.setdefault(inputs[other].slot, set()).add(inputs[storage].slot)

    def _overlap(self, first: Storage, second: Storage) -> bool:
        if first is second or not overlap(self.given[first], self.given[second]):
            return False
        self.require(self.script.call(overlap, self.tape.inputs[first].label, self.tape.inputs[second].label))
        return True

    def _is_rearranged(self, array: Array) -> bool:
        given = self.tape.inputs.get(array._storage) if type(array) is Array else None
        return id(array) in self.odd or (given is not None and given.form == "packed")

    def _as_odd(self, value: Any) -> Any:
        """What is made from a `memmap` or from big-endian data may be that again, or may be the same array."""
        if not issubclass(type(value), Array) or value._is_scalar:
            return value
        if id(value) in self.labels:
            value = value._view(value._layout)
        self.odd.add(id(value))
        self.keep(value, None)
        return value

    def _is_element(self, array: Any, index: Any) -> bool:
        items = actual(index if type(index) is tuple else (index,))
        is_whole = all(issubclass(type(each), int | np.integer) and type(each) is not bool for each in items)
        return is_whole and (type(array) is Array or is_ref(array, Sort.DATA)) and len(items) == actual(array).ndim

    def _indexed_before_steps(self, array: Any, index: Any, is_element: bool, writes: bool) -> Any:
        """An element of the caller's array is a number like any other. A slice whose bounds change from one call to
        the next is an input of its own, if the whole would have to be copied or the bounds would have to be pinned.

        Gives the stand-in; or with `writes`, an array and an index that mean the same. None if it does not apply.
        """
        label, is_data = self.labels.get(id(array)), is_ref(array, Sort.DATA)
        if label is None or label in self.late or not (is_data or type(array) is Array):
            return None
        given = array.target_ if is_data else self.given[array._storage]
        items = index if type(index) is tuple else (index,)
        kinds = _BASIC_INDICES | str if is_data else _BASIC_INDICES
        is_basic = self.is_static(index) and all(isinstance(x, kinds) and type(x) is not bool for x in actual(items))
        if type(given) not in (np.ndarray, np.memmap) or not is_basic:
            return None
        if is_data:
            return None if writes or is_element else self.read(f"{label}[{self.text(index)}]", given[actual(index)])
        is_at_hand = self.placement.home is None or (given.size <= MOST_ON_HOST and given.base is None)
        if is_element and not writes and not self.has_written and is_at_hand:
            if self.placement.home is not None:
                self.require(f"{label}.base is None")
            self.element_accesses += 1
            return self.read(f"{label}[{self.text(index)}]", given[actual(index)])
        if not self.varies(index):
            return None
        is_copied = self.placement.home is not None or self.tape.inputs[array._storage].form == "packed"
        if (
            not (is_copied and array.size > _MOST_COPIED)
            and self.sizing.is_on
            and not any(type(item) is Ref for item in items)
        ):
            return None
        if self.variety(index) == 1:
            return None
        whole = items if any(item is ... for item in items) else (*items, ...)
        view = self.read(f"{label}[{self.text(whole)}]", given[actual(whole)])
        if writes:
            return view, (() if is_element else ...)
        return view[()] if is_element else view


def _with_integers(
    convert: Callable[[Any], Any], args: Any, kwargs: dict[str, Any], data: tuple[Any, ...] = ()
) -> tuple[Any, Any]:
    """With each integer that varies converted. `data` are the positions and keywords of those that are no sizes."""

    def leaf(value: Any) -> Any:
        is_integer = type(value) in (Varying, Size) and issubclass(number_type(value), int | np.integer)
        return convert(value) if is_integer or type(value) is slice else value

    def converted(key: int | str, value: Any) -> Any:
        return value if key in data else map_leaves(leaf, value)

    return tuple(converted(*each) for each in enumerate(args)), {key: converted(key, x) for key, x in kwargs.items()}


def _refusing(reason: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise Unfused(reason)

    return refuse
