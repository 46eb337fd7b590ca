"""Correctly rounded division of whole numbers, such as pixels, by one divisor, without the slow divider.

With `r` the rounded reciprocal of `d`, the estimate `q = x * r` corrected by `r` times the remainder `x - q * d`, both
by FMA, is the rounded `x / d` as long as nothing overflows or underflows (Brisebarre, Muller and Raina, 2004). For
values cast from integers that depends on the divisor alone. Checking the range of other values as well made layer
norm 20% slower on Zen 4 than dividing did.
"""

from fusion.core.kernel import Kernel
from fusion.core.operations import Op
from fusion.cpu_kernels.memory import pick
from fusion.cpu_kernels.vector import Vector

# Even beside a 64-bit integer, this leaves quotients and remainders far from the limits of float32.
_LARGEST_DIVISOR = 2.0**32


def divides_integers(kernel: Kernel, n: int) -> bool:
    """Whether instruction `n` is an exact division of a value that was cast from an integer."""
    step = kernel.instructions[n]
    if step.op != Op.DIVIDE or step.attribute is not None:
        return False
    dividend = kernel.instructions[step.args[0]]
    return dividend.op == Op.CAST and kernel.instructions[dividend.args[0]].dtype.kind != "f"


def safe_reciprocal(divisor: Vector) -> Vector:
    """0 for a divisor that is out of range, or negative, which would give a zero the wrong sign."""
    return ((divisor >= 1 / _LARGEST_DIVISOR) & (divisor <= _LARGEST_DIVISOR)).select(1 / divisor, 0)


def divide(x: Vector, divisor: Vector, reciprocal: Vector) -> Vector:
    """`x / divisor`, given one lane of `safe_reciprocal`."""

    def quickly() -> Vector:
        spread = pick([reciprocal], [0] * x.lanes)
        estimate = x * spread
        return (-estimate).multiply_add(divisor, x).multiply_add(spread, estimate)

    return x.emitter.branch(reciprocal.bits.equals(0).any(), lambda: x / divisor, quickly)
