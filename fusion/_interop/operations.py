"""Records one operation on labelled arrays: the library's on their samples, and NumPy's on their data.

It is fused only if the labels agree, so that nothing is to be aligned, and the two give the same dtype.
"""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._interop import for_dask, for_pandas, for_xarray
from fusion._interop.labelled import Declined, Derivation, Held, Labelled, Sample, quietly, split_keywords
from fusion._interop.operators import imitation
from fusion._interop.terms import MOST_STEPS, Tasks, Term, along, made_up
from fusion._jit import purity
from fusion._jit.obstacles import Cause
from fusion._jit.tracer import Tracer
from fusion._jit.values import actual
from fusion._jit.wrappers import is_operator
from fusion.core.dtypes import SUPPORTED
from fusion.core.libraries import is_dask, labelling_library

_LIBRARIES = {"pandas": for_pandas, "xarray": for_xarray, "dask.array": for_dask}
_NO_BROADCASTING = "the labels differ, so {} must align them"


def library_of(value: Any) -> Any:
    return _LIBRARIES[labelling_library(type(value)) or ""]


def _lazy_form(data: Any) -> tuple[Any, ...] | None:
    return (type(data._meta), tuple(map(type, data.shape))) if is_dask(data) else None


class LabelRecorder:
    """Its methods raise `Declined` for what is left to the library."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.script = tracer, tracer.script
        self.tasks = Tasks(tracer)
        self._agreed: set[tuple[Any, str, str]] = set()

    def dear(self, text: str, today: Any) -> Held:
        self.script.lines.append(f"{(variable := self.script.variable())} = {text}")
        self.script.dear.add(variable)
        return Held(variable, today)

    def _asked(self, function: Callable[..., Any], *operands: Held) -> Held:
        today = function(*(each.today for each in operands))
        return self.dear(self.script.call(function, *(each.text for each in operands)), today)

    def _fixed(self, function: Callable[..., Any], *operands: Held) -> Held:
        """An answer that the record relies on."""
        answer = self._asked(function, *operands)
        self.script.require(f"{answer.text} == {self.script.name(answer.today)}")
        return answer

    def opened(self, held: Held) -> Labelled:
        """An array that the region did not compute."""
        library, tracer = library_of(held.today), self.tracer
        form = self._fixed(library.form_of, held)
        if not isinstance(dtype := form.today[0], np.dtype) or dtype not in SUPPORTED:
            raise Declined(f"there are no kernels for {dtype} data")
        sample, given = self._asked(library.sample_of, held, form), self._asked(library.data_of, held)
        dims = library.dims_of(held.today)
        if type(given.today) is np.ndarray:
            data = tracer.admit(*given)
            shape = tracer.shown(data.shape)
        elif self._fixed(_lazy_form, given).today == (np.ndarray, (int,) * len(dims)):
            data = self.tasks.numbered(Term(dtype, dims, given))
            shape = tuple(tracer.read(f"{given.text}.shape[{n}]", each) for n, each in enumerate(given.today.shape))
        else:
            raise Declined("its data is not in NumPy's arrays of known sizes")
        tracer.numpy_time -= library.OPENING * (3 if library is for_pandas and len(dims) > 1 else 1)
        return Labelled(library, data, dims, shape, sample, library.owners_of(held))

    def _derived(self, function: Any, operands: list[Any], keywords: tuple[str, ...]) -> Held:
        """The sample that the library makes of those of the operands."""
        labelled = [each for each in operands if type(each) is Labelled]
        others = [Sample if type(x) is Labelled else _example(x) for x in operands]
        derivation, library = Derivation(function, others, keywords), labelled[0].library
        self.tracer.numpy_time += library.UNARY if len(labelled) == 1 else library.BINARY
        if library is for_dask:  # whose samples have nothing that could change
            return Held("None", derivation(*(each.sample.today for each in labelled)))
        return self._asked(derivation, *(each.sample for each in labelled))

    def _owners(self, operands: list[Labelled]) -> dict[Any, Held]:
        library, owners = operands[0].library, dict(operands[0].owners)
        for key, theirs in (pair for each in operands[1:] for pair in each.owners.items()):
            ours = owners.setdefault(key, theirs)
            if ours.text != theirs.text and (key, ours.text, theirs.text) not in self._agreed:
                self.tracer.numpy_time -= library.COMPARING
                if not self._fixed(library.agree, Held(self.script.name(key), key), ours, theirs).today:
                    raise Declined(_NO_BROADCASTING.format(library.NAME))
                self._agreed |= {(key, ours.text, theirs.text), (key, theirs.text, ours.text)}
        return owners

    def _equal(self, one: Any, other: Any) -> bool:
        return one is other or bool(self.tracer.call(operator.eq, one, other))

    def _extents(self, name: str, labelled: list[Labelled], plain: list[Array], dims: tuple[Any, ...]) -> list[Any]:
        """Those of the result. Only Dask broadcasts an extent of 1, and a plain array is matched by position."""
        library, extents = labelled[0].library, dict[Any, Any]()
        shapes = [(each.dims, each.shape) for each in labelled]
        for each in plain:
            is_placed = library is not for_xarray or all(x.dims == dims for x in labelled)
            if each.ndim > len(dims) or not is_placed or not library.takes(name, each.ndim, dims):
                raise Declined(f"{library.NAME} has its own rules for broadcasting")
            shapes.append((dims[len(dims) - each.ndim :], self.tracer.shown(each.shape)))
        for n, (own, shape) in enumerate(shapes):
            for dimension, extent in zip(own, shape, strict=True):
                if self._equal(known := extents.setdefault(dimension, extent), extent):
                    continue
                stretches = library is for_dask or (library is for_xarray and n >= len(labelled))
                if library is for_dask and self._equal(known, 1):
                    extents[dimension] = extent
                elif not (stretches and self._equal(extent, 1)):
                    raise Declined(_NO_BROADCASTING.format(library.NAME))
        return [extents[each] for each in dims]

    def _holds(self, question: Callable[..., bool], *operands: Any) -> bool:
        if any(type(each) is Array and not each.shape for each in operands):
            self.tracer.give_up("a bound is computed", cause=Cause.ORDER)
        return self.tracer.is_static(operands) and bool(self.tracer.hoist(question, *operands))

    def elementwise(self, theirs: Any, ours: Any, operands: list[Any], keywords: tuple[str, ...]) -> Labelled:
        """`theirs` is the library's function, and `ours` does the same to the data."""
        labelled = [each for each in operands if type(each) is Labelled]
        library, name = labelled[0].library, str(ours.__name__).strip("_")
        if any(each.library is not library for each in labelled):
            raise Declined("it is used together with another library's arrays")
        sample = self._derived(theirs, operands, keywords)
        if labelling_library(type(model := sample.today.value)) is None or library_of(model) is not library:
            raise Declined(f"{name} gives a {type(model).__name__}")
        options = split_keywords(operands, keywords)[1]
        labelled, dims = library.placed(name, labelled, options), library.dims_of(model)
        owners = self._owners(labelled)
        shape = self._extents(name, labelled, [x for x in operands if type(x) is Array and x.shape], dims)
        placed = iter(labelled)
        operands = [next(placed) if type(each) is Labelled else each for each in operands]
        if any(type(each.data) is Term for each in labelled):
            data = self._term(ours, operands, keywords, dims)
        else:
            arrays = [along(x.data, x.dims, dims) if type(x) is Labelled else x for x in operands]
            size = math.prod(max(labelled, key=lambda each: len(each.dims)).data.shape)
            args, kwargs = split_keywords(arrays, keywords)
            in_order = list(inspect.signature(ours).bind(*args, **kwargs).arguments.values()) if kwargs else args
            library.check(name, in_order, size, self._holds)
            data = self._on_arrays(ours, args, kwargs)
        return self._result(name, labelled, data, tuple(shape), sample, owners)

    def _on_arrays(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_meaning = purity.package_of(function) == "fusion" and not is_operator(function)
        return function(*args, **kwargs) if is_meaning else self.tracer.call(function, *args, **kwargs)

    def _term(self, function: Any, operands: list[Any], keywords: tuple[str, ...], dims: tuple[Any, ...]) -> Term:
        if self.tasks.terms > MOST_STEPS:
            self.tracer.give_up("the work is too long for one task", cause=Cause.ORDER)
        terms = [self._as_term(each, dims) for each in operands]
        example = quietly(imitation(function), [*map(made_up, terms)], keywords)
        return self.tasks.numbered(Term(example.dtype, dims, None, function, tuple(terms), keywords))

    def _as_term(self, value: Any, dims: tuple[Any, ...]) -> Any:
        data = value.data if type(value) is Labelled else value
        if type(data) is not Array:
            return data
        if (label := self.tracer.labels.get(id(data))) is None or label in self.tracer.late:
            self.tracer.give_up("an array is computed before Dask is given it", cause=Cause.ORDER)
        own = value.dims if type(value) is Labelled else dims[len(dims) - data.ndim :]
        return self.tasks.numbered(Term(data.dtype, own, Held(label, self.tracer.given[data._storage])))

    def along_axes(self, theirs: Any, name: str, x: Labelled, args: Any, kwargs: dict[str, Any]) -> Labelled | Array:
        """A reduction or a shift. A Series is reduced to a number."""
        if type(x.data) is Term or not self.tracer.is_static((*args, *kwargs.values())):
            raise Declined(f"{name} is not elementwise arithmetic")
        args, kwargs = self.tracer.pin(args), {key: self.tracer.pin(each) for key, each in kwargs.items()}
        sample = self._derived(theirs, [x, *args, *kwargs.values()], tuple(kwargs))
        data, owners = x.library.along_axes(name, x, *args, **kwargs)
        if x.library is for_pandas and not data.shape:
            return data  # type: ignore[no-any-return]
        return self._result(name, [x], data, self.tracer.shown(data.shape), sample, owners)

    def _result(
        self, name: str, operands: list[Labelled], data: Any, shape: Any, sample: Held, owners: dict[Any, Held]
    ) -> Labelled:
        library, model = operands[0].library, sample.today.value
        if type(data) not in (Array, Term) or data.dtype != library.dtype_of(model) or data.ndim != model.ndim:
            raise Declined(f"{name} gives {library.dtype_of(model)} in {library.NAME}, but not in NumPy")
        if type(data) is Array and any(data._storage is each.data._storage for each in operands):
            data = data.copy()
        owners = {key: owners[key] for key in library.keys_of(model)}
        return Labelled(library, data, library.dims_of(model), shape, sample, owners)


def _example(value: Any) -> Any:
    """An operand that has no labels, as it goes with samples."""
    if type(value) is not Array:
        return actual(value)
    return value.dtype.type(1) if value._is_scalar else np.ones((1,) * value.ndim, value.dtype)
