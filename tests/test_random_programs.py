"""Random programs with views, writes, joins, gathers, reductions, scans and selections do what they do in NumPy."""

import itertools

import numpy as np
import pytest

import fusion as fx
from tests.random_programs import DATA_SETS, random_program


def assert_same_values(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


def assert_as_contiguous(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.flags.c_contiguous >= wanted.flags.c_contiguous
        assert got.flags.f_contiguous >= wanted.flags.f_contiguous


def aliasing(arrays):
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


def check_jitted(program, impure, strict=True):
    jitted = fx.jit(program.function(impure), strict=strict)
    for data_set in range(DATA_SETS):
        bases, numpy_bases = program.data(data_set), program.data(data_set)
        expected = program.function()(*program.arguments_over(numpy_bases))
        actual = jitted(*program.arguments_over(bases))
        assert_same_values(actual + bases, expected + numpy_bases)
        assert list(map(type, actual)) == list(map(type, expected))
        assert_as_contiguous(actual, expected)
        assert aliasing(actual + bases) == aliasing(expected + numpy_bases)


def check_lazy(program):
    numpy_bases = program.data(0)
    bases = [fx.asarray(base) for base in numpy_bases]
    expected = program.function()(*program.arguments_over(numpy_bases))
    actual = program.function()(*program.arguments_over(bases))
    assert_same_values(actual + bases, expected + numpy_bases)
    assert_as_contiguous(actual, expected)
    # An Array has no address to compare, so aliasing shows in what a write changes.
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if wanted.ndim and wanted.flags.writeable:
            got[(0,) * wanted.ndim] = wanted[(0,) * wanted.ndim] = 100 + n
    assert_same_values(actual + bases, expected + numpy_bases)


CHECKS = {
    "replayed": lambda program: check_jitted(program, impure=False),
    "split": lambda program: check_jitted(program, impure=True),
    "lazy": check_lazy,
}


@pytest.mark.parametrize("mode", CHECKS)
def test_random_programs_agree_with_numpy(device, mode):
    for seed in range(20 if device == "cpu" else 3):  # OpenCL compiles take far longer
        program = random_program(seed, length=8)
        try:
            CHECKS[mode](program)
        except Exception as error:
            error.add_note(str(program))
            raise


def test_random_complex_programs_agree_with_numpy(device):
    for seed in range(5 if device == "cpu" else 1):
        program = random_program(seed, length=8 if device == "cpu" else 4, is_complex=True)
        try:
            check_jitted(program, impure=False, strict=False)
            check_lazy(program)
        except Exception as error:
            error.add_note(str(program))
            raise
