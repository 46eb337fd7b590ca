"""Rounding floats to whole numbers.

x86 before SSE4.1 has no instruction for it, and LLVM would call the C library once for each lane.
"""

import numpy as np

from fusion.cpu_kernels.vector import Vector


def _has_instruction(x: Vector) -> bool:
    return x.emitter.target.is_arm or x.emitter.target.has("sse4.1")


def rint(x: Vector) -> Vector:
    if _has_instruction(x):
        return x.call("rint")
    all_whole = 2.0 ** np.finfo(x.dtype).nmant
    magnitude = abs(x)
    return (magnitude < all_whole).select(magnitude + all_whole - all_whole, magnitude).call("copysign", x)


def floor(x: Vector) -> Vector:
    if _has_instruction(x):
        return x.call("floor")
    nearest = rint(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Vector) -> Vector:
    return x.call("ceil") if _has_instruction(x) else -floor(-x)


def trunc(x: Vector) -> Vector:
    return x.call("trunc") if _has_instruction(x) else floor(abs(x)).call("copysign", x)
