"""The operators: NumPy's functions and ours, written over the primitives. Importing this registers them."""

from fusion._ops import (  # noqa: F401
    correlating,
    creation,
    einsum,
    elementwise,
    formulas,
    indexing,
    joining,
    linear_algebra,
    matmul,
    matrices,
    methods,
    quantized,
    reductions,
    scans,
    searching,
    selecting,
    selections,
    views,
)
