"""Pickles are a stored format: those of a release keep loading, and new ones name nothing private."""

import base64
import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx

# What version 0.1.0 made of `samples()`, for each protocol. Never make these again.
RELEASED = json.loads((Path(__file__).parent / "data" / "pickles-0.1.0.json").read_text())
X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def samples():
    one = fx.QParams(0.5, 3, "uint8", rounding="half_away")
    each = fx.QParams([0.5, 0.25, 2], [0, -1, 5], "int8", axis=1)
    a = fx.asarray(X)
    return {
        "array": a,
        "view": (a * 2).T[::-1],
        "reduction": a.sum(),
        "per-tensor params": one,
        "per-axis params": each,
        "per-tensor": fx.quantize(X, one),
        "per-axis": fx.quantize(X, each),
        "per-axis on a device": fx.quantize(a, each),
    }


def assert_whole(loaded):
    assert {name: type(each) for name, each in loaded.items()} == {name: type(each) for name, each in samples().items()}
    for name, values in (("array", X), ("view", (X * 2).T[::-1]), ("reduction", X.sum())):
        assert_array_equal(np.asarray(loaded[name] + 1), values + 1, strict=True)
    one, each = loaded["per-tensor params"], loaded["per-axis params"]
    assert (one.scale, one.zero_point, one.dtype, one.axis, one.rounding) == (0.5, 3, "uint8", None, "half_away")
    assert (each.scale.tolist(), each.zero_point.tolist()) == ([0.5, 0.25, 2], [0, -1, 5])
    assert (each.dtype, each.axis, each.rounding) == ("int8", 1, "half_even")
    by_channel = np.int8([[-4, -5, 5], [2, 7, 7]])
    for name, params, codes, kind in (
        ("per-tensor", one, np.uint8([[0, 1, 3], [5, 7, 9]]), np.ndarray),
        ("per-axis", each, by_channel, np.ndarray),
        ("per-axis on a device", each, by_channel, fx.Array),
    ):
        assert loaded[name].params == params and type(loaded[name].codes) is kind
        assert_array_equal(np.asarray(loaded[name].codes), codes, strict=True)
        assert_array_equal(fx.dequantize(loaded[name]), (codes.astype(int) - params.zero_point) * params.scale)


@pytest.mark.parametrize("protocol", RELEASED)
def test_released_pickles_load(protocol, device):
    assert_whole(pickle.loads(base64.b64decode(RELEASED[protocol])))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_new_pickles_name_only_public_paths(protocol, device):
    data = pickle.dumps(samples(), protocol)
    assert_whole(pickle.loads(data))
    # A global is "module name" before protocol 4, and two strings from then on.
    words = {word for _, text, _ in pickletools.genops(data) if isinstance(text, str) for word in text.split()}
    assert {word for word in words if word.startswith("fusion")} == {"fusion"}
    assert words & set(fx.__all__) >= {"asarray", "QArray", "QParams"}
