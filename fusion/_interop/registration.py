"""Importing this lets jitted functions and operators take other libraries' arrays."""

from fusion._interop.calls import ForeignArrays
from fusion._interop.for_pyopencl import PyOpenClArrays
from fusion._interop.translator import LabelTranslator
from fusion._jit.function import LIBRARIES
from fusion._jit.translation import TRANSLATORS

LIBRARIES += [PyOpenClArrays(), ForeignArrays()]
TRANSLATORS.append(LabelTranslator)
