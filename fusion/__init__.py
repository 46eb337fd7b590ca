"""A JIT compiler that turns NumPy code into fused CPU and OpenCL kernels."""

import os as _os

# In a checkout the back ends and `quant` lie beside this package; installed, they lie inside it.
if not _os.path.isdir(_os.path.join(__path__[0], "cpu_kernels")):
    __path__.append(_os.path.dirname(__path__[0]))
