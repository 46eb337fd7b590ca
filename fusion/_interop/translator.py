"""Decides what a call means that is given a labelled array: work on its data, a selection, or the library's own."""

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.fallback import map_leaves
from fusion._array.operands import read_only
from fusion._array.registry import name_of
from fusion._array.varying import Varying
from fusion._interop import for_dask, for_pandas, meanings
from fusion._interop.labelled import Declined, Held, Labelled, quietly
from fusion._interop.operations import LabelRecorder, library_of
from fusion._interop.operators import imitation
from fusion._interop.terms import Term
from fusion._jit import objects, purity, rehearsal
from fusion._jit.obstacles import Cause
from fusion._jit.tracer import SYNTAX, Tracer
from fusion._jit.values import IN_PLACE, MISSING, PROTOCOLS, Method, Ref, Sort, actual, flattened
from fusion._jit.wrappers import is_operator
from fusion._ops.elementwise import is_fused
from fusion.core.errors import DeviceError, UnsupportedError
from fusion.core.libraries import labelling_library, module, rough_size
from fusion.core.trees import Spec

_PACKAGES = ("pandas", "xarray", "dask")
_OF_FORM = ("shape", "ndim", "size")


def _is_labelled(value: Any) -> bool:
    return type(value) is Ref and value.sort_ is Sort.LABELLED


def _kind_of_work(value: Any) -> tuple[Any, ...]:
    """Quick to get, and likely the same for arrays that are left to their library for the same reason."""
    return rough_size(value).bit_length() // 2, value.dtype if hasattr(type(value), "dtype") else None


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _in_place(function: Any, library: Any, left: Any, right: Any) -> Any:
    return function(library.copied(left), right)


class LabelTranslator:
    """Implements `Translator`. The stand-in for a computed array has a sample as its target, and no variable."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.script, self.recorder = tracer, tracer.script, LabelRecorder(tracer)
        self._computed: dict[int, Labelled] = {}  # by the id of the stand-in
        self._opened: dict[str, Labelled] = {}  # by the variable
        self._selected: dict[str, Held] = {}  # by the expression
        self._selections: dict[str, str] = {}  # the expression of each of those variables
        self._described: set[str] = set()
        self._hinted: set[str] = set()

    @property
    def has_tasks(self) -> bool:
        """A single operation is as quick in NumPy."""
        options = self.tracer.options
        return self.recorder.tasks.steps > (not options.insists and not options.placement.named)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target = function.target_ if type(function) is Ref else function
        owner = [function] if type(function) is Ref else [function.owner] if type(function) is Method else []
        given = flattened((args, kwargs)) if target is np.select else (*owner, *args, *kwargs.values())
        if not (labelled := list(filter(_is_labelled, given))):
            return MISSING
        for each in labelled:
            self._hint(each)
        try:
            return self._call(function, target, args, kwargs)
        except (UnsupportedError, DeviceError):
            raise
        except Exception as error:  # the library raises its own as the statement runs
            if type(error) is not Declined and self.tracer.sizing.is_used:
                raise
            kind = f"{library_of(labelled[0].target_).NAME} {type(labelled[0].target_).__name__}"
            self.tracer.give_up(f"the {kind} is left to its own library: {error}")

    def _hint(self, value: Ref) -> None:
        if value.label_ and value.label_ not in self._hinted and value.label_ not in self._selections:
            self._hinted.add(value.label_)
            today = self.script.name(_kind_of_work(value.target_))
            self.script.hints.append(f"{self.script.call(_kind_of_work, value.label_)} == {today}")

    def _call(self, function: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(function) is Method:
            return (
                self._method(function.owner, function.name, args, kwargs) if _is_labelled(function.owner) else MISSING
            )
        if _is_labelled(function):
            raise Declined("it is called")
        if target is getattr or target is hasattr:
            return self._attribute(target, *args) if _is_labelled(args[0]) else MISSING
        if id(target) in SYNTAX:
            is_theirs = not objects.is_instance_of_user(args[0]) if target not in PROTOCOLS else _is_labelled(args[0])
            return self._syntax(target, *args, **kwargs) if is_theirs else MISSING
        if is_operator(target) or purity.is_array_function(target):
            return self._function(target, args, kwargs)
        if type(target) is types.MethodType or purity.package_of(target) not in _PACKAGES:
            return MISSING
        name, first = getattr(target, "__name__", ""), next(filter(_is_labelled, (*args, *kwargs.values())))
        if type(function) is Ref:
            self.tracer.require(f"{function.label_} is {self.script.name(target)}")
        if args and first is args[0] and getattr(type(first.target_), name, None) is target:
            return self._method(first, name, args[1:], kwargs)
        library, package = library_of(first.target_), module(labelling_library(type(first.target_)) or "")
        if getattr(package, name, None) is target and name in library.FUNCTIONS:
            return self._elementwise(target, library.FUNCTIONS[name], args, kwargs)
        if library is for_dask and getattr(package, name, None) is target and hasattr(target, "_ufunc"):
            return self._function(getattr(np, name), args, kwargs)
        raise Declined(f"{name_of(target)} is not elementwise arithmetic")

    def _open(self, value: Ref) -> Labelled:
        if self.tracer.has_written:  # perhaps to memory of which the library gives us a copy
            self.tracer.give_up("a labelled array is used after a write", cause=Cause.ORDER)
        if id(value) in self._computed:
            return self._computed[id(value)]
        if value.label_ not in self._opened:
            self._opened[value.label_] = self.recorder.opened(Held(value.label_, value.target_))
        return self._opened[value.label_]

    def _stand_in(self, value: Any) -> Any:
        if type(value) is not Labelled:
            return value
        made = Ref(self.tracer, Sort.LABELLED, "", value.sample.today.value)
        self._computed[id(made)] = value
        self.tracer.keep(made, None)
        return made

    def _operand(self, value: Any) -> Any:
        if _is_labelled(value):
            return self._open(value)
        value = self.tracer.lower(value)
        is_array = type(value) is Array and value.__class__ is not Array and id(value) not in self.tracer.odd
        is_plain = purity.is_constant(value) and type(value) not in (tuple, frozenset, slice, range)
        if not (is_array or is_plain or type(value) is Varying):
            raise Declined(f"a {self.tracer.type_of(value).__name__} is an operand")
        return value

    def _elementwise(self, theirs: Any, ours: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [*map(self._operand, (*args, *kwargs.values()))]
        return self._stand_in(self.recorder.elementwise(theirs, ours, operands, tuple(kwargs)))

    def _syntax(self, function: Any, first: Any, *rest: Any) -> Any:
        if function in meanings.OPERATORS:
            return self._elementwise(function, function, (first, *rest), {})
        if IN_PLACE.get(function) in meanings.OPERATORS:
            return self._updated(function, first, *rest)
        if function is len and not first.label_:
            return self._open(first).shape[0]
        if function is len:
            return self.tracer.hoist(len, first)
        if function is not operator.getitem:
            raise Declined(f"{function.__name__} is not elementwise arithmetic")
        key, is_frame = rest[0], type(first.target_).__name__ == "DataFrame"
        is_name = self.tracer.is_static(key) and (type(actual(key)) is str or (is_frame and type(actual(key)) is int))
        if not is_name or not first.label_ or type(first.target_).__name__ in ("Series", "Array"):
            raise Declined("indexing is not elementwise arithmetic")
        text = f"{first.label_}[{self.tracer.text(key)}]"
        return self._selection(text, lambda: first.target_[actual(key)])

    def _updated(self, function: Any, left: Any, right: Any) -> Any:
        """`+=` and its like. Dask's arrays have none, so for them it only sets the variable."""
        if not _is_labelled(left):
            if not self.tracer.is_static(left) or type(left) is list:
                raise Declined("it is added to an array in place")
            return self._elementwise(function, IN_PLACE[function], (left, right), {})
        if library_of(left.target_) is for_dask:
            return self._elementwise(function, IN_PLACE[function], (left, right), {})
        if left.label_ or (old := self._open(left)).is_shared:
            raise Declined("it is changed in place")
        theirs = functools.partial(_in_place, function, old.library)
        new = self.recorder.elementwise(theirs, IN_PLACE[function], [old, self._operand(right)], ())
        if new.dims != old.dims or type(new.data) is not type(old.data):
            raise Declined("it is changed in place")
        self._computed[id(left)] = new
        return left

    def _selection(self, text: str, select: Callable[[], Any]) -> Ref:
        """A column, a variable or a coordinate. Each selection is a new object, though they share their data."""
        if text not in self._selected:
            if labelling_library(type(today := quietly(select, [], ()))) is None:
                raise Declined("what is read from it is no array")
            held = self._selected[text] = self.recorder.dear(text, today)
            self._selections[held.text] = text
            self.script.require(f"type({held.text}) is {self.script.name(type(today))}")
        else:
            self.tracer.numpy_time += for_pandas.OPENING
        made = Ref(self.tracer, Sort.LABELLED, *self._selected[text])
        self.tracer.keep(made, None)
        return made

    def _attribute(self, function: Any, owner: Ref, name: Any, *default: Any) -> Any:
        name, target, library = self.tracer.pin(name), owner.target_, library_of(owner.target_)
        is_declared = objects.class_attribute(type(target), name) is not MISSING
        if is_declared and function is hasattr and name in ("__array__", "__len__", "shape", "ndim"):
            return True
        if function is getattr and is_declared:
            if name in (*library.METHODS, *library.ALONG_AXES, library.VALUES_METHOD):
                return Method(self.tracer, owner, name)
            if name in library.VALUES:
                return self._values(owner)
            if name in _OF_FORM and owner.label_:
                return self.tracer.hoist(getattr, owner, name)
            if name in (*_OF_FORM, "dtype"):
                shape, data = (opened := self._open(owner)).shape, opened.data
                return {"shape": shape, "ndim": len(shape), "size": math.prod(shape), "dtype": data.dtype}[name]
        may_select = type(target).__name__ in ("DataFrame", "DataArray", "Dataset") and name[0] != "_"
        if function is hasattr or is_declared or not owner.label_ or not may_select:
            raise Declined(f"the attribute {name!r} is not elementwise arithmetic")
        return self._selection(self.script.call(getattr, owner.label_, repr(name)), lambda: getattr(target, name))

    def _values(self, value: Any) -> Any:
        """The data, as `numpy.asarray` gives it."""
        if not _is_labelled(value):
            return value
        opened = self._open(value)
        if type(opened.data) is Term or opened.data._is_scalar:
            raise Declined("its values are asked for")
        if value.label_:
            return opened.data
        opened.is_shared = True
        if opened.library is not for_pandas:
            return opened.data
        return opened.data[...] if value.target_.to_numpy().flags.writeable else read_only(opened.data)

    def _method(self, owner: Ref, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        library, theirs = library_of(owner.target_), functools.partial(_call_method, name)
        if name in library.METHODS:
            if name == "round":
                args, kwargs = self.tracer.pin(args), {key: self.tracer.pin(each) for key, each in kwargs.items()}
            return self._elementwise(theirs, library.METHODS[name], (owner, *args), kwargs)
        if name in library.ALONG_AXES:
            args, kwargs = self.tracer.lower((tuple(args), kwargs))
            return self._stand_in(self.recorder.along_axes(theirs, name, self._open(owner), args, kwargs))
        if name != library.VALUES_METHOD or args or kwargs:
            raise Declined(f"{name!r} is not elementwise arithmetic")
        return self._values(owner)

    def _function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One of NumPy's or of ours."""
        if is_operator(function):
            kwargs = {key: each for key, each in kwargs.items() if key != "device"}
            if "to" in kwargs or (function._definition is not None and function.__name__ not in meanings.ELEMENTWISE):
                raise Declined(f"{function.__name__} is not elementwise arithmetic")
            if function._definition is not None:
                return self._elementwise(imitation(function), function, args, kwargs)
            function = function._in_numpy
        if isinstance(function, np.ufunc) and function.nout == 1 and is_fused(function):
            if kwargs or len(args) != function.nin or function.signature is not None:
                raise Declined(f"this use of {function.__name__} is not elementwise arithmetic")
            return self._elementwise(function, function, args, {})
        if function in meanings.DELEGATING and not kwargs and _is_labelled(args[0]):
            ours = library_of(args[0].target_).METHODS[name := meanings.DELEGATING[function]]
            return self._elementwise(function, ours, self.tracer.pin(args) if name == "round" else args, {})
        libraries = {library_of(each.target_) for each in flattened((args, kwargs)) if _is_labelled(each)}
        if function is np.where and libraries == {for_dask}:
            return self._elementwise(function, meanings.choose, args, kwargs)
        if function not in meanings.CONVERTING or (function is np.array and kwargs.keys() - {"dtype"}):
            raise Declined(f"{name_of(function)} is not elementwise arithmetic")
        args, kwargs = map_leaves(self._values, (tuple(args), kwargs))
        return self.tracer.call(function, *args, **kwargs)

    def describe(self, value: Ref, describe: Callable[[Any], str]) -> str:
        if label := value.label_:
            is_taken = label in self._described
            self._described.add(label)
            return self.recorder.dear(self._selections[label], None).text if is_taken else label
        made = self._computed[id(value)]
        self.tracer.numpy_time -= made.library.LABELLING
        data = self.recorder.tasks.text(made.data) if type(made.data) is Term else describe(made.data)
        return self.script.call(made.library.labelled, made.sample.text, data, *(x.text for x in made.owners.values()))

    def finish(self) -> None:
        self.recorder.tasks.finish()

    def spec_of(self, value: Ref) -> Any:
        if value.label_:
            return rehearsal.spec_of(value.target_)
        made = self._computed[id(value)]
        return Spec(actual(made.shape), made.data.dtype)

    def explanations(self) -> list[Any]:
        return self.recorder.tasks.explanations()
