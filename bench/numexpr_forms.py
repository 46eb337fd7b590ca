"""The elementwise workloads as numexpr has to be given them. It has no erf, no float16 and no 8- or 16-bit integers.

Its literals are float64, so constants are passed as float32 to keep the dtype of the workload.
"""

import numpy as np


def _in_float32(evaluate, expression, **values):
    return evaluate(expression, {name: np.asarray(value, np.float32) for name, value in values.items()})


def activation_chain(evaluate, x, y, slope):
    z = _in_float32(evaluate, "a * tanh(b * (x - y))", x=x, y=y, a=1.7, b=0.6)
    z = _in_float32(evaluate, "where(z > 0, z, slope * z)", z=z, slope=slope)
    expression = "where(z < low, low, where(z > high, high, z))"
    return _in_float32(evaluate, expression, z=z, low=-0.25, high=1.5)


def gelu(evaluate, x):
    expression = "half * x * (1 + tanh(a * (x + b * x * x * x)))"
    return _in_float32(evaluate, expression, x=x, half=0.5, a=0.7978845608, b=0.044715).astype(x.dtype, copy=False)


def blend(evaluate, a, b, t):
    return _in_float32(evaluate, "a * (1 - t) + b * t", a=a, b=b, t=t)


def haversine(evaluate, lat1, lon1, lat2, lon2):
    h = "sin((lat2 - lat1) * k / 2) ** 2 + cos(lat1 * k) * cos(lat2 * k) * sin((lon2 - lon1) * k / 2) ** 2"
    values = {"lat1": lat1, "lon1": lon1, "lat2": lat2, "lon2": lon2, "k": np.pi / 180}
    return evaluate(f"12742.0 * arcsin(sqrt({h}))", values)


def adam(evaluate, weight, grad, m, v):
    m = _in_float32(evaluate, "a * m + b * g", m=m, g=grad, a=0.9, b=0.1)
    v = _in_float32(evaluate, "a * v + b * g * g", v=v, g=grad, a=0.999, b=0.001)
    return _in_float32(evaluate, "w - rate * m / (sqrt(v) + eps)", w=weight, m=m, v=v, rate=0.001, eps=1e-8), m, v


def vegetation_index(evaluate, near_infrared, red):
    return _in_float32(evaluate, "where(a + b > 0, (a - b) / (a + b), gap)", a=near_infrared, b=red, gap=np.nan)


def heat_step(evaluate, u):
    views = {"c": u[1:-1, 1:-1], "s": u[2:, 1:-1], "n": u[:-2, 1:-1], "e": u[1:-1, 2:], "w": u[1:-1, :-2]}
    return _in_float32(evaluate, "c + k * (s + n + e + w - 4 * c)", k=0.2, **views)


FORMS = {form.__name__: form for form in (activation_chain, gelu, blend, haversine, adam, vegetation_index, heat_step)}
