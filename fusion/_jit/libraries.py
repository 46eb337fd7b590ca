"""The Python of SciPy, scikit-learn and scikit-image, which is recorded and split like the user's own."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusion._jit import purity
from fusion._jit.reader import Reader

PACKAGES = ("scipy", "sklearn", "skimage", "array_api_compat", "array_api_extra")
MEMOISED = type(functools.lru_cache(len))


def is_library(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    return purity.home_of(function).partition(".")[0] in PACKAGES and purity.is_installed(function)


def is_formula(function: Any) -> bool:
    """Whether this is one of SciPy's pure functions that is written with NumPy's, as `softmax` is."""
    is_special = is_library(function) and purity.home_of(function).startswith("scipy.special.")
    return is_special and "array_namespace" in function.__code__.co_names


def bare(function: Any) -> Any:
    """With `SCIPY_ARRAY_API=1` each ufunc of `scipy.special` has a wrapper, which only chooses a namespace."""
    wrapped = getattr(function, "__wrapped__", None) if is_library(function) else None
    return wrapped if isinstance(wrapped, np.ufunc) and function.__module__ == "scipy.special" else function


def only_checks(function: types.FunctionType) -> bool:
    """By its name. Such a function is long and gains nothing, so to try a driver would only slow the first call."""
    return function.__code__.co_name.lstrip("_").startswith(("check_", "validate_", "assert_"))


def calls_back(function: Any) -> bool:
    """Whether this is given a function, which it calls and does not keep."""
    function = function.__func__ if type(function) is types.MethodType else function
    if type(function) is not types.FunctionType:
        return False
    home = str(function.__module__)
    if home.startswith(("pandas.", "xarray.")):
        return function.__name__ in ("pipe", "assign")
    if not home.startswith(("scipy.optimize.", "scipy.integrate.", "scipy.differentiate.")):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and code.co_varnames[:1] in (("fun",), ("func",), ("f",), ("F",))


class Callback:
    """A function of the user's in the hands of a library. `call` runs it with its regions."""

    def __init__(self, function: Any, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self.__wrapped__, self._call = function, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


class DistinctShapes:
    """Stands for a set of shapes that vary, which is only counted or unpacked. To hash them would pin them."""

    def __init__(self, reader: Reader, shapes: list[tuple[Any, ...]]) -> None:
        self.reader = reader
        self.shapes = [each for n, each in enumerate(shapes) if each not in shapes[:n]]

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.shapes if len(self.shapes) == 1 else set(map(self.reader.pin, self.shapes)))

    def __eq__(self, other: object) -> bool:
        self.reader.give_up("sets of shapes are compared")


class WarningState:
    """Stands for `warnings.catch_warnings()`. Kernels give no warnings, so there is nothing for its filters to do."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __enter__(self) -> None:
        self.reader.filters += 1

    def __exit__(self, *error: object) -> None:
        self.reader.filters -= 1
