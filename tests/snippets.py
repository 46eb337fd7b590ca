"""Runs a line or two of NumPy code in NumPy, under `jit` and on lazy arrays, and compares.

In a snippet `;` separates statements, and the last one is the result. It may use the names in `inputs`.
"""

import re
import warnings

import numpy as np
import pytest

import fusion as fx
from tests.abilities import is_refusal
from tests.sources import run_source


def inputs():
    rng = np.random.default_rng(3)
    holes = rng.standard_normal((5, 7), np.float32)
    holes[1], holes[3, 2], holes[0, 6] = np.nan, np.nan, np.nan
    return {
        "v": rng.standard_normal(12, np.float32),
        "x": rng.standard_normal((5, 7), np.float32),
        "y": rng.standard_normal((5, 7), np.float32),
        "f": np.asfortranarray(rng.standard_normal((5, 7), np.float32)),
        "cube": rng.standard_normal((4, 6, 3)),
        "half": rng.standard_normal((5, 7)).astype(np.float16),
        "n": rng.integers(-9, 10, (5, 7), np.int32),
        "image": rng.integers(0, 256, (4, 6, 3), np.uint8),
        "ids": np.array([4, 0, -1, 2, -5, 2]),
        "mask": rng.random((5, 7)) < 0.5,
        "holes": holes,
        "nothing": np.zeros((0, 3), np.float32),
        "zx": rng.standard_normal((5, 14), np.float32).view(np.complex64),
        "zy": rng.standard_normal((5, 14), np.float32).view(np.complex64),
        "zv": rng.standard_normal(24).view(np.complex128),
        "zbig": rng.standard_normal((37, 150)).view(np.complex128),
    }


def compiled(snippet, findable=True):
    """The snippet as a function, and the names of its arguments."""
    *statements, last = snippet.split("; ")
    names = [name for name in inputs() if re.search(rf"(?<![\w\"]){name}\b", snippet)]
    namespace = {"np": np, "sliding_window_view": np.lib.stride_tricks.sliding_window_view, "__name__": "snippet"}
    run_source("\n    ".join([f"def snippet({', '.join(names)}):", *statements, f"return {last}"]), namespace, findable)
    return namespace["snippet"], names


def arguments(names):
    fresh = inputs()
    return [fresh[name] for name in names]


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def quietly(function, values):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return function(*values)


def _assert_equal(actual, expected, roundings):
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        if roundings and wanted.dtype.kind in "fc":
            tolerance = roundings * float(np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def assert_agrees(snippet, roundings=0, strict=True):
    """Results, final arguments, aliasing and contiguity are NumPy's. Floats may differ by so many roundings."""
    function, names = compiled(snippet)
    numpy_values, values = arguments(names), arguments(names)
    expected = leaves(quietly(function, numpy_values))
    actual = leaves(quietly(fx.jit(function, strict=strict), values))
    _assert_equal(actual + values, expected + numpy_values, roundings)
    for got, wanted in zip(actual, expected, strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, np.ndarray):
            assert got.flags.writeable == wanted.flags.writeable
            assert got.flags.c_contiguous >= wanted.flags.c_contiguous
            assert [np.shares_memory(got, v) for v in values] == [np.shares_memory(wanted, v) for v in numpy_values]
    values = arguments(names)
    actual = leaves(quietly(fx.jit(compiled(snippet, findable=False)[0]), values))
    _assert_equal(actual + values, expected + numpy_values, roundings)
    lazy = [fx.asarray(value) for value in arguments(names)]
    actual = leaves(quietly(function, lazy))
    _assert_equal(actual + lazy, expected + numpy_values, roundings)
    for got, wanted in zip(actual, expected, strict=True):
        assert not isinstance(got, fx.Array) or got._is_scalar == np.isscalar(wanted)


def assert_raises_as_numpy(snippet):
    function, names = compiled(snippet)
    with pytest.raises(Exception) as raised:
        quietly(function, arguments(names))
    assert raised.type not in (NameError, AttributeError, SyntaxError)
    with pytest.raises(raised.type):
        fx.jit(function)(*arguments(names))
    with pytest.raises(raised.type):
        list(map(np.asarray, leaves(function(*map(fx.asarray, arguments(names))))))


def is_slow(device):
    """Whether it is an OpenCL device that is no GPU."""
    return device != "cpu" and not fx.is_supported(np.negative, np.ones(1, np.float32), device="gpu")


def assert_all(check, snippets, device, **options):
    """Checks each line. An OpenCL device that is no GPU compiles slowly, and so gets a sample."""
    failures = []
    for snippet in snippets.strip().splitlines()[:: 12 if is_slow(device) else 1]:
        try:
            check(snippet.strip(), **options)
        except (Exception, pytest.fail.Exception) as error:
            if is_refusal(error):
                continue
            error.add_note(f"in: {snippet.strip()}")
            failures.append(error)
    if failures:
        raise BaseExceptionGroup("snippets that differ from NumPy", failures)
