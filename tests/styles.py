"""For programs that take a decorator, and must observe the same with `jit` as with none."""

import numpy as np


def data(*shape, seed=0):
    return np.random.default_rng(seed).random(shape or (4, 6))


def on_each(function, *more):
    """Three calls with different data."""
    return [function(data(seed=seed), *more) for seed in range(3)]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_alike([*got.items()], [*expected.items()])
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, np.ndarray | np.generic | float) and np.asarray(expected).dtype.kind in "fc":
        rounding = np.finfo(np.asarray(expected).dtype).eps
        np.testing.assert_allclose(got, expected, 1000 * rounding, 1000 * rounding, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)
