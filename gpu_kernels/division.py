"""Correctly rounded division of many lanes by one divisor, with one true division between them.

With `r` the rounded reciprocal of `d`, the estimate `q = x * r` corrected by `r` times the remainder `x - q * d`, both
by FMA, is the rounded `x / d` as long as nothing overflows or underflows (Brisebarre, Muller and Raina, 2004). An item
for which something might divides all its lanes again.
"""

from collections.abc import Mapping, Sequence

from fusion.core.dtypes import DType
from fusion.gpu_kernels.lanes import Lane, Values
from fusion.gpu_kernels.source import Source, c_type

# Lanes for each divisor. A float16 layer norm of 2**26 elements on an H100 took 101 us, and 116 by true divisions.
LEAST_SHARING = 4


def divide_all(source: Source, dtype: DType, operands: Mapping[Lane, Sequence[str]]) -> Values:
    """`operands` are each lane's dividend and divisor."""
    kind, is_safe = c_type(dtype), source.let("bool", "true", "safe")
    invert, divide = source.helper("invert", dtype), source.helper("divide_by_inverse", dtype)
    divisors = dict.fromkeys(divisor for _, divisor in operands.values())
    inverses = {divisor: source.let(kind, f"{invert}({divisor}, &{is_safe})") for divisor in divisors}
    quotients = {
        lane: source.let(kind, f"{divide}({x}, {divisor}, {inverses[divisor]}, &{is_safe})")
        for lane, (x, divisor) in operands.items()
    }
    with source.block(f"if (!{is_safe})"):
        for lane, (x, divisor) in operands.items():
            source.line(f"{quotients[lane]} = {x} / {divisor};")
    return quotients
