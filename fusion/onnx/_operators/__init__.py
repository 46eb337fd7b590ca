"""The operators, each under ONNX's name. They are written in NumPy, and work on its arrays and on ours."""

from fusion.onnx._operators import (  # noqa: F401
    arithmetic,
    control,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    sampling,
    shapes,
    spectra,
)
