"""The ufuncs of `scipy.special`, as operators.

With `SCIPY_ARRAY_API=1`, SciPy looks here for what to call on an `Array`. It would else take each one to the host.
"""

import inspect as _inspect

import numpy as _np

from fusion._operator import Operator as _Operator
from fusion._ops.elementwise import ufunc_implementation as _implementation


def __getattr__(name: str) -> _Operator:
    absent = AttributeError(f"module 'fusion.special' has no attribute {name!r}")
    if name.startswith("_"):
        raise absent
    import scipy.special

    public = getattr(scipy.special, name, len)
    function = _inspect.unwrap(public)  # SciPy wraps each function that it looks for here; a few are no ufuncs
    is_ufunc = isinstance(function, _np.ufunc)
    if function is public and not is_ufunc:
        raise absent
    operator = _Operator(f"special.{name}", _implementation(function, "__call__") if is_ufunc else None, function)
    operator.__doc__ = str(operator.__doc__).replace("numpy.", "scipy.", 1)
    return globals().setdefault(name, operator)  # type: ignore[no-any-return]
