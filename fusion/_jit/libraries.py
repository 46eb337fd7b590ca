"""The Python of SciPy, scikit-learn and scikit-image, which is recorded and split like the user's own."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion._jit import purity
from fusion._jit.reader import Reader

PACKAGES = ("scipy", "sklearn", "skimage", "array_api_compat", "array_api_extra")
NUMPY_INFO = getattr(np, "__array_namespace_info__", object)()  # since NumPy 2.1
MEMOISED = type(functools.lru_cache(len))
# These look only at what a function or a class is.
REFLECTING = (inspect.isclass, inspect.isfunction, inspect.ismethod)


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


def describes_numpy(function: Any) -> bool:
    """Whether this is a method of the object that tells a library what NumPy can do."""
    return any(function is each for each in vars(type(NUMPY_INFO)).values())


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


class WarningState:
    """Stands for `warnings.catch_warnings()`. Kernels give no warnings, so there is nothing for its filters to do."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __enter__(self) -> None:
        self.reader.filters += 1

    def __exit__(self, *error: object) -> None:
        self.reader.filters -= 1


def on_warnings(reader: Reader, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A library's call of one of `WARNING_FUNCTIONS`."""
    if function is warnings.catch_warnings and not args and not kwargs:
        return WarningState(reader)
    if function is not warnings.catch_warnings and reader.filters and args and reader.pin(args[0]) == "ignore":
        return None
    return reader.refuse(function)


WARNING_FUNCTIONS = (warnings.catch_warnings, warnings.simplefilter, warnings.filterwarnings)
