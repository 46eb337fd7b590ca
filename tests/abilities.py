"""What the device under test lacks, and so what a test may ask of it."""

import contextlib

import numpy as np
import pytest

import fusion as fx

DIVISION = "correctly rounded division"
# The OpenCL specification's bound for float32 `/` and `sqrt` where they are not correctly rounded.
DIVISION_ULPS = 3
_under_test = []


@contextlib.contextmanager
def under_test(device):
    """Within the block, the functions below speak of this device."""
    name = fx.asarray(np.float32([0]), device=device).device
    # Listing the devices would load the OpenCL drivers, which tests of the CPU must do without.
    _under_test.append(() if name == "cpu" else next(each.lacks for each in fx.devices() if each.name == name))
    try:
        yield
    finally:
        _under_test.pop()


def lacks(feature):
    return bool(_under_test) and feature in _under_test[-1]


def need(*features):
    """Skips the test on a device that lacks one of them."""
    if missing := [feature for feature in features if lacks(feature)]:
        pytest.skip(f"the device lacks {' and '.join(missing)}")


def held(dtypes):
    """Those that the device has."""
    return [dtype for dtype in dtypes if dtype != np.float64 or not lacks("float64")]


def is_refusal(outcome):
    """Whether this is the error with which a device that does lack float64 refuses it."""
    return lacks("float64") and isinstance(outcome, fx.UnsupportedError) and "lacks float64" in str(outcome)


def flushed(result, *args):
    """Where the device may take the result, or an argument of the same shape, for zero."""
    places = np.zeros(np.shape(result), bool)
    for each in (result, *args) if lacks("subnormals") else ():
        if isinstance(each, np.ndarray | np.generic) and each.dtype == np.float32 and each.shape == places.shape:
            places |= (each != 0) & (abs(each) < np.finfo(np.float32).smallest_normal)
    return places
