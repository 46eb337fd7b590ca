import json

import numpy as np
import pytest
import safetensors.numpy

import fusion as fx


def contents():
    w = np.random.default_rng(0).standard_normal((6, 8), np.float32)
    return {
        "whole": fx.QArray(np.arange(5, dtype=np.uint16), fx.QParams(0.5, 3, "uint16", rounding="half_away")),
        "channels": fx.QArray(np.arange(6, dtype=np.int8).reshape(2, 3), fx.QParams([1, 2], [0, -1], axis=0)).T,
        "blocks": fx.quantize(w, fx.choose_qparams(w, axis=1, block_size=4, bits=4)).T,
        "input": fx.QParams(0.25, 7, "uint8"),
        "bias": w[::-1, ::2],
        "swapped": w.astype(">f8"),
        "number": np.float16(2),
        "empty": np.zeros((0, 3), bool),
        "held": fx.asarray(w) * 2,
    }


@pytest.fixture
def path(tmp_path):
    fx.save_safetensors(tmp_path / "model.safetensors", contents())
    return tmp_path / "model.safetensors"


def test_everything_comes_back(path, device):
    for where in (None, device):
        saved, loaded = contents(), fx.load_safetensors(path, device=where)
        assert list(loaded) == list(saved) and loaded.pop("input") == saved["input"]
        for name, value in loaded.items():
            expected = saved[name]
            if type(expected) is fx.QArray:
                assert value.params == expected.params
                value, expected = value.codes, expected.codes
            assert type(value) is (fx.Array if where else np.ndarray)
            assert (value.shape, value.dtype.name) == (expected.shape, expected.dtype.name)
            np.testing.assert_array_equal(value, expected)


def test_other_programs_read_and_write_such_files(path):
    tensors = safetensors.numpy.load_file(path)
    assert tensors["blocks.codes"].shape == (4, 6) and tensors["channels.zero_point"].tolist() == [0, -1]
    safetensors.numpy.save_file({"w": np.arange(3)}, path)
    assert fx.load_safetensors(path)["w"].tolist() == [0, 1, 2]


def test_damage_is_never_loaded(path):
    good = path.read_bytes()
    flipped = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(40, len(good), 23)]
    for damaged in (b"", good[:50], good[:-1], good + b"0", *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model.safetensors (is damaged|has version)"):
            fx.load_safetensors(path)


def test_a_newer_version_is_refused(path):
    safetensors.numpy.save_file({"w": np.arange(3)}, path, {"fusion": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match=r"version 2 .* upgrade fusion"):
        fx.load_safetensors(path)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"w": [1, 2]}, TypeError, "'w' is a list"),
        ({"w": np.ma.array([1.0])}, TypeError, "MaskedArray"),
        ({"w": np.array(["text"])}, TypeError, "cannot hold"),
        ({1: np.ones(1)}, TypeError, "keys are strings"),
        ({"w": fx.QParams(1.0), "w.scale": np.ones(1)}, ValueError, "'w.scale' is taken"),
    ],
)
def test_a_refused_save_keeps_the_earlier_file(path, values, error, message):
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        fx.save_safetensors(path, values)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fx.load_safetensors(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        fx.save_safetensors(tmp_path / "absent" / "file", {})
