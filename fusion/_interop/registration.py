"""Importing this lets jitted functions and operators take other libraries' arrays."""

from fusion._interop.calls import ForeignArrays
from fusion._interop.for_pyopencl import PyOpenClArrays
from fusion._jit.function import LIBRARIES

LIBRARIES += [PyOpenClArrays(), ForeignArrays()]
