"""Pure functions that have no kernel, such as `np.sort`. Each is one step of the replay, or else a small constant.

The forms of its results are found by calling it on made-up data, and every replay checks them.
"""

import math
from typing import Any

import numpy as np

from fusion._array.array import Array, Role
from fusion._array.fallback import map_leaves, read_value
from fusion._array.operands import as_array, from_host, is_constant, read_only
from fusion._array.qarray import QArray
from fusion._array.registry import name_of
from fusion._array.trace import Fallback
from fusion._array.varying import Varying
from fusion._jit import purity
from fusion._jit.obstacles import Cause
from fusion._jit.reader import Reader
from fusion._jit.results import Describer
from fusion._jit.script import MISS, UNSTEADY, Verdict
from fusion._jit.tape import HostCall, Input
from fusion._jit.trials import try_out
from fusion._jit.values import Ref, Sort, actual, flattened, is_ref
from fusion.core import graph, host
from fusion.core.dtypes import HostArray, is_storable
from fusion.core.operations import Op
from fusion.core.sizes import pinned, today, varies
from fusion.core.trees import is_named_tuple

# A constant is kept if it has at most this many bytes, and the region's constants at most `MOST_CONSTANT_BYTES`.
_LARGEST_CONSTANT, MOST_CONSTANT_BYTES = 256 << 10, 2 << 20
# The trial call doubles the cost of the first. Beyond these sizes, the microseconds that a split costs do not matter.
_MOST_ELEMENTS, _MOST_IN_LINALG = 1 << 22, 1 << 20
_WORK = 32  # its result is kept until the next kernel runs, so few of them should be unrolled
_OF_DATA_LENGTH = ("nonzero", "flatnonzero", "argwhere", "where", "compress", "extract", "trim_zeros", "getitem")
_SIZED = "with sizes that vary"
_WRITING_KEYWORDS = ("out", "overwrite")


class Host:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._of_numbers: set[str] = set()  # the variables of such steps' results
        self.constant_bytes = 0
        self.elements = 0  # that the trial calls were given or gave
        self.operands: list[Ref] = []  # the caller's arrays of other dtypes that steps read

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], reason: str) -> Any:
        reader = self.reader
        args, kwargs = map_leaves(lambda x: read_only(as_array(x)) if type(x) is QArray else x, (tuple(args), kwargs))
        args, kwargs = map_leaves(reader.shown, (args, kwargs))
        leaves = flattened((args, kwargs))
        self._check(function, leaves, kwargs, reason)
        numbers = [each for each in leaves if type(each) in (Varying, slice) and reader.varies(each)]
        sizes = self._sizes(leaves)
        if not numbers or reader.variety(numbers) == 1 or (sizes and not reader.can_split):
            args, kwargs = map_leaves(reader.pin, (args, kwargs))
            numbers = []
        arrays = [each for each in leaves if issubclass(type(each), Array)]
        are_constants = all(self._is_fixed(x) and x.nbytes <= _LARGEST_CONSTANT for x in arrays)
        is_known = are_constants and not numbers and not any(is_ref(each, Sort.DATA) for each in leaves)
        if not is_known:
            self._check_form_is_steady(function, leaves, arrays, reason)
        examples: list[tuple[Any, HostArray]] = []
        trial_args, trial_kwargs = map_leaves(lambda x: self._example(x, is_known, examples), (args, kwargs))
        try:
            outcome = try_out(function, trial_args, trial_kwargs)
        except Exception:
            reader.give_up(reason)
        parts = flattened(outcome)
        self.elements += sum(each.size for each in (*parts, *(x for _, x in examples)) if isinstance(each, np.ndarray))
        sources = {id(x) for part in parts if isinstance(part, np.ndarray) for x in _viewed(part, examples)}
        if any(id(x) in sources and not (type(x) is Ref and x.label_ in reader.late) for x in leaves):
            reader.give_up(f"{name_of(function)} gives a view that kernels cannot follow")
        if is_known and self._keeps(parts):
            return map_leaves(lambda x: from_host(x) if type(x) is np.ndarray else x, outcome)
        if not all(map(_is_data, parts)) or reader.filters:  # a replay would show the warnings that a library hides
            reader.give_up(reason)
        data = [each for each in leaves if is_ref(each, Sort.DATA) and each.label_ not in reader.late]
        if data and reader.has_written:  # which may be to the same memory, seen as another dtype
            reader.give_up(f"{name_of(function)} comes after a write", cause=Cause.ORDER)
        self.operands += data
        is_fallback = not all(map(self._is_of_numbers, leaves))
        fallback = reader.here(reason) if is_fallback else None
        return self._step(function, args, kwargs, outcome, bool(sources) or len(parts) > 1, fallback, sizes)

    def _sizes(self, leaves: list[Any]) -> list[Any]:
        """The sizes that a result's extents may follow, the likeliest first, if any of them vary.

        A wrong guess splits the function, so they are pinned in one that cannot be split.
        """
        reader = self.reader
        shapes = [reader.shape_of(x) for x in leaves if issubclass(type(x), Array) or is_ref(x, Sort.DATA)]
        numbers = [reader.sizing.size(each, reader.node) for each in leaves if type(each) is Varying]
        sizes = (*sum(shapes, ()), *map(math.prod, shapes), *(each for each in numbers if each is not None))
        if not reader.can_split:
            pinned(tuple(shapes))
        return list(sizes) if varies(sizes) else []

    def _is_fixed(self, array: Array) -> bool:
        is_sized = self.reader.sizing.is_used and self.reader.can_split
        return is_constant(array) and not (is_sized and (varies(array._layout) or graph.is_sized(array._node)))

    def _is_of_numbers(self, value: Any) -> bool:
        """Whether an operand is made from numbers and constants alone. Work on those is no fallback."""
        if type(value) is Ref:
            return value.label_ in self._of_numbers
        if not issubclass(type(value), Array):
            return True
        buffers = [node for node in graph.ancestors([value._node]) if node.op == Op.BUFFER]
        slots = {each.slot for each in self.reader.tape.inputs.values() if each.label in self._of_numbers}
        return all(node.attribute.constant or node.attribute.slot in slots for node in buffers)

    def _check(self, function: Any, leaves: list[Any], kwargs: dict[str, Any], reason: str) -> None:
        writes = any(key.startswith(_WRITING_KEYWORDS) and value is not None for key, value in kwargs.items())
        calls = [x for x in leaves if type(x) is not Ref and callable(x)]
        is_impure = not all(purity.is_constant(x) or purity.is_array_function(x) or x in (str, object) for x in calls)
        if writes or is_impure or getattr(function, "__name__", "") in purity.METHODS_WITH_EFFECTS:
            self.reader.give_up(reason)

    def _check_form_is_steady(self, function: Any, leaves: list[Any], arrays: list[Array], reason: str) -> None:
        reader, name = self.reader, getattr(function, "__name__", "")
        deciding = [x for x in arrays if x.dtype == bool] if name == "getitem" else arrays
        picks = name in _OF_DATA_LENGTH or name.startswith("unique") or name.endswith("1d")
        depends = picks and not all(is_constant(each) for each in deciding)
        if (depends and not (name == "where" and len(leaves) == 3)) or reader.position in reader.experience.barred:
            what = "x[mask]" if name == "getitem" else name_of(function)
            reader.give_up(f"the length of {what} depends on the data")
        if (reader.position, _SIZED) in reader.experience.barred:
            reader.give_up(f"the length of {name_of(function)} is not known before it runs")
        size = sum(math.prod(reader.shape_of(x)) for x in leaves if is_ref(x, Sort.DATA) or issubclass(type(x), Array))
        if size > (_MOST_IN_LINALG if "linalg" in name_of(function) else _MOST_ELEMENTS) and reader.can_split:
            reader.give_up(reason)

    def _example(self, value: Any, is_known: bool, examples: list[tuple[Any, HostArray]]) -> Any:
        """Read-only, so that a function that writes to it is found out."""
        if issubclass(type(value), Array):
            example = read_value(value, "") if is_known else _made_up(value)
        else:
            example = actual(value)
        if isinstance(example, np.ndarray):
            example = example.view()
            example.flags.writeable = False
            examples.append((value, example))
        return example

    def _keeps(self, parts: list[Any]) -> bool:
        arrays = [each for each in parts if not purity.is_constant(each)]
        if not all(type(x) is np.ndarray and is_storable(x.dtype) and x.nbytes <= _LARGEST_CONSTANT for x in arrays):
            return False
        total = self.constant_bytes + sum(each.nbytes for each in arrays)
        if total > MOST_CONSTANT_BYTES or not all(x.flags.writeable and x.flags.forc for x in arrays):
            return False
        self.constant_bytes = total
        return True

    def _step(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        outcome: Any,
        may_alias: bool,
        fallback: Fallback | None,
        sizes: list[Any],
    ) -> Any:
        reader, script, describer = self.reader, self.reader.script, Describer(self.reader)
        labels, reader.labels = reader.labels, {}  # an input is passed as it is by then, with the writes made to it
        try:
            texts = [*map(describer.describe, args), *(f"{key}={describer.describe(x)}" for key, x in kwargs.items())]
        finally:
            reader.labels = labels
        if reader.tape.follows_write([each._node for each in describer.arrays.values()]):
            reader.give_up(f"{name_of(function)} may raise, and comes after a write", cause=Cause.ORDER)
        if any(each._role is Role.ARRAY for each in describer.arrays.values()):
            reader.give_up(f"{name_of(function)} has no kernel")  # its result would have to be an `Array` too
        step = HostCall(describer.computed(with_writes=False), [], [], fallback)
        reader.tape.steps.append(step)
        reader.work += _WORK
        position = (reader.position, _SIZED) if sizes else reader.position
        guards, script.lines, script.on_failure = script.lines, step.lines, Verdict(UNSTEADY, position)
        try:
            label = script.assign(script.call(reader.quietly(function), *texts))
            known = set(reader.late)
            stand_in = self._admit(label, outcome, may_alias, step.results, sizes)
            if fallback is None:
                self._of_numbers |= reader.late - known
            return stand_in
        finally:
            script.lines, script.on_failure = guards, MISS

    def _admit(self, label: str, value: Any, may_alias: bool, results: list[Input], sizes: list[Any]) -> Any:
        reader, script, kind = self.reader, self.reader.script, type(value)
        script.require(f"type({label}) is {script.name(kind)}")
        if issubclass(kind, tuple | list):
            script.require(f"len({label}) == {len(value)}")
            parts = ((script.assign(f"{label}[{n}]"), part) for n, part in enumerate(value))
            items = [self._admit(*part, may_alias, results, sizes) for part in parts]
            return kind(*items) if is_named_tuple(kind) else kind(items)
        sized = reader.sizing.guessed(value, sizes) if kind is np.ndarray else None
        if kind is np.ndarray:
            reader.require_form(label, value, sized)
        reader.late.add(label)
        if not is_storable(value.dtype) or (kind is np.ndarray and not host.is_addressable(value)):
            return Ref(reader, Sort.DATA, label, value)
        stand_in = reader.tape.add_input(label, value, late=True, sized=sized)
        stand_in._storage.sealed = may_alias and value.base is not None
        results.append(reader.tape.inputs[stand_in._storage])
        reader.keep(stand_in, label)
        return stand_in


def _viewed(part: HostArray, examples: list[tuple[Any, HostArray]]) -> list[Any]:
    return [value for value, example in examples if part is example or np.may_share_memory(part, example)]


def _is_data(value: Any) -> bool:
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject


def _made_up(array: Array) -> Any:
    """Zeros are valid indices. A square matrix is the identity, which every factorisation takes."""
    layout = today(array._layout)
    lowest, highest = layout.bounds() if layout.size else (0, 0)
    memory = np.zeros(highest + 1 - lowest, array.dtype)
    values = host.strided(memory, layout._replace(offset=layout.offset - lowest))
    if array.dtype.kind in "fc" and array.ndim > 1 and layout.shape[-1] == layout.shape[-2]:
        values[...] = np.eye(layout.shape[-1])
    elif array.dtype.kind in "fc":
        memory[:] = np.linspace(0.1, 1, len(memory))
    elif array.dtype.kind != "b":
        memory[1::2] = 1  # LAPACK prints complaints about what is made of zeros alone
    return values[()] if array._is_scalar else values
