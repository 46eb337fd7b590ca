"""The ufuncs of `scipy.special` that are built from the primitives. Every element takes every branch."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fusion._ops import special_fits as fits
from fusion._ops.ufuncs import UFUNCS, Definition, equal, isnan, maximum, minimum, signbit
from fusion.core.graph import Node, apply, constant, where
from fusion.core.operations import Mark, Op

# From here on the gamma functions are their asymptotic series. `gamma` multiplies for longer, to give exact factorials.
_ASYMPTOTIC, _MOST_FACTORIAL = 8, 24

_log, _log1p, _exp, _rint = (functools.partial(apply, op) for op in (Op.LOG, Op.LOG1P, Op.EXP, Op.RINT))


def _contracted(node: Node) -> Node:
    return Node(node.op, node.args, node.shape, node.dtype, Mark.RELAXED)


def _horner(x: Node, coefficients: Sequence[Node | float]) -> Node:
    last = coefficients[-1]
    value = last if isinstance(last, Node) else constant(last, x.dtype)
    for coefficient in coefficients[-2::-1]:
        value = _contracted(_contracted(value * x) + coefficient)
    return value


def _fitted(x: Node, fit: fits.Fit) -> Node:
    above, below = fit[x.dtype.itemsize]
    return _horner(x, above) / _horner(x, below) if len(below) > 1 else _horner(x, above)


def _sin_pi(r: Node) -> Node:
    """For `r` within a half of 0."""
    return r * _fitted(r * r, fits.SIN_PI)


def _stirling(x: Node) -> Node:
    """What Stirling's formula leaves out of `gammaln`."""
    inverse = apply(Op.DIVIDE, 1, x)
    return inverse * _fitted(inverse * inverse, fits.STIRLING)


def _recurrence(x: Node, until: int) -> tuple[Node, Node]:
    """`gammaln(2 + u)` for the `u` within a half of 0 that is whole steps from `x`, and the factors of those steps.

    They divide `gamma(2 + u)` below 1.5, and else multiply it. This holds from -0.5 to `until`.
    """
    whole = apply(Op.FLOOR, minimum(x, until) + 0.5)
    whole = where(x < 0.5, 0, whole)  # the sum may have been rounded up
    u = minimum(x, until) - whole
    factors = where(whole < 2, where(whole < 1, x * (x + 1), x), 1)
    for step in range(2, until):
        factors = where(whole > step, factors * (u + step), factors)
    return u * _fitted(u, fits.LOG_GAMMA), factors


def gammaln(x: Node) -> Node:
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    near, factors = _recurrence(y, _ASYMPTOTIC)
    is_far = y >= _ASYMPTOTIC
    logarithm = _log(where(is_far, y, abs(factors)))
    far = (y - 0.5) * (logarithm - 1) + (_stirling(y) + (math.log(2 * math.pi) - 1) / 2)
    value = where(is_far, far, where(y < 1.5, near - logarithm, near + logarithm))
    sine = abs(_sin_pi(x - _rint(x)))
    reflected = where(equal(sine, 0), math.inf, -_log(y * sine * (1 / math.pi)) - value)
    return where(equal(y, math.inf), x, where(is_reflected, reflected, value))


def gamma(x: Node) -> Node:
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    near, factors = _recurrence(y, _MOST_FACTORIAL)
    is_far = y >= _MOST_FACTORIAL
    # Far out it is a product of two parts, each of which is finite for as long as the result or its reciprocal is.
    bounded = minimum(y, 190 if x.dtype.itemsize == 8 else 45)
    second = where(is_far, apply(Op.POWER, bounded, bounded * 0.5 - 0.25), 1)
    scale = _exp(where(is_far, _stirling(bounded), near))
    far = second * _exp(-bounded) * math.sqrt(2 * math.pi)
    first = where(y < 1.5, scale / factors, scale * where(is_far, far, factors))
    sine = _sin_pi(x - _rint(x))
    is_odd = ~equal(_rint(_rint(x) * 0.5) * 2, _rint(x))
    reflected = apply(Op.DIVIDE, math.pi, where(is_odd, -sine, sine) * y) / first / second
    return where(is_reflected, where(equal(sine, 0), math.nan, reflected), first * second)


def digamma(x: Node) -> Node:
    is_reflected = x < 0
    y = abs(x)
    whole = apply(Op.FLOOR, minimum(y, _ASYMPTOTIC))
    u = minimum(y, _ASYMPTOTIC) - whole
    high, low = fits.ROOT[x.dtype.itemsize]
    # The reciprocals of the steps from 1 + u to y are summed as one fraction.
    above, below = where(whole < 1, constant(-1, x.dtype), 0), where(whole < 1, y, 1)
    for step in range(1, _ASYMPTOTIC - 1):
        takes = whole > step
        above, below = where(takes, above * (u + step) + below, above), where(takes, below * (u + step), below)
    near = (u - high - low) * _fitted(u, fits.DIGAMMA)
    inverse = apply(Op.DIVIDE, 1, y)
    far = _log(y) - inverse * (inverse * _fitted(inverse * inverse, fits.DIGAMMA_TAIL) + 0.5)
    is_far = y >= _ASYMPTOTIC
    value = where(is_far, far, near + above / below)
    r = x - _rint(x)
    of_next = where(whole < 1, near, value + inverse)
    reflected = where(equal(r, 0), math.nan, of_next - _sin_pi(-abs(r) + 0.5) * math.pi / _sin_pi(r))
    return where(is_reflected, reflected, where(equal(x, 0) & signbit(x), math.inf, value))


def _inverse_erf(y: Node, closeness: Node) -> Node:
    """`erfinv(y)`, given `1 - y**2` without the error of rounding `y`."""
    w = -_log(closeness)
    root, is_near, is_far = apply(Op.SQRT, w), w < 2.25**2, w > 4.5**2
    t = where(is_near, w, where(is_far, root - 4.5, root - 2.25))

    def polynomial(part: int) -> Node:
        pieces = [each[y.dtype.itemsize][part] for each in (fits.ERFINV, fits.ERFINV_TAIL, fits.ERFINV_FAR)]
        rows = zip(*pieces, strict=True)
        return _horner(t, [where(is_near, a, where(is_far, constant(c, y.dtype), b)) for a, b, c in rows])

    return y * where(equal(w, math.inf), w, polynomial(0) / polynomial(1))


def logit(x: Node) -> Node:
    nearer = minimum(x, -x + 1) + 0
    is_tiny = abs(nearer) < 4 * float(np.finfo(x.dtype).smallest_normal)  # its reciprocal may overflow
    size = _log1p((nearer * -2 + 1) / where(is_tiny, nearer * 2.0**64, nearer))
    size = where(nearer < 0, math.nan, where(is_tiny, size + 64 * math.log(2), size))
    return apply(Op.COPYSIGN, size, x - 0.5)


def _times(logarithm: Callable[[Node], Node]) -> Definition:
    return lambda x, y: where(equal(x, 0) & ~isnan(y), 0, x * logarithm(y))


def rel_entr(x: Node, y: Node) -> Node:
    excess = abs(x - y) / minimum(x, y)
    logarithm = where(excess < math.inf, apply(Op.COPYSIGN, _log1p(excess), x - y), _log(x) - _log(y))
    outside = where(equal(x, 0) & (y >= 0), constant(0, x.dtype), math.inf)
    return where(isnan(x) | isnan(y), math.nan, where((x > 0) & (y > 0), x * logarithm, outside))


FROM_SCIPY: dict[str, Definition] = {
    **{op: UFUNCS[op] for op in (Op.ERF, Op.ERFC, Op.EXPIT, Op.NDTR)},
    "gammaln": gammaln,
    "gamma": gamma,
    "psi": digamma,
    "erfinv": lambda y: _inverse_erf(y, (-y + 1) * (y + 1)),
    "erfcinv": lambda q: -_inverse_erf(q - 1, q * (-q + 2)),
    "ndtri": lambda p: _inverse_erf(p * 2 - 1, p * 4 * (-p + 1)) * math.sqrt(2),
    "logit": logit,
    "log_expit": lambda x: -(maximum(-x, 0) + _log1p(_exp(-abs(x)))),
    "xlogy": _times(_log),
    "xlog1py": _times(lambda y: where(abs(y) < 2.0**-60, y, _log1p(y))),  # one unit is much of a subnormal
    "entr": lambda x: where(x < 0, -math.inf, where(equal(x, 0), 0, -x * _log(x))),
    "rel_entr": rel_entr,
}
UFUNCS.update(FROM_SCIPY)
