"""Explanations, tracebacks, the public names and the command line."""

import inspect
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fusion as fx
from fusion.__main__ import main
from fusion.core import cache

ROOT = Path(__file__).parent.parent
X = np.ones((64, 32), np.float32)
SVG = "{http://www.w3.org/2000/svg}"


@fx.jit
def layer(x, w):
    return np.tanh(x @ w + 1).sum(1)


def test_each_kernel_shows_its_operations_traffic_and_end():
    product, total = layer.explain(X, X.T).kernels
    assert product.operations == ("matmul", "add", "tanh")
    assert (product.bytes_read, product.bytes_written) == (2 * X.nbytes, 64 * 64 * 4)
    assert "reads 16,384 bytes and writes 16,384" in str(product) and f"ends because {product.reason}" in str(product)
    assert "64 positions, reducing 64" in str(total) and "result" in total.reason


def test_the_picture_has_a_box_for_each_kernel():
    explanation = layer.explain(X, X.T)
    picture = ElementTree.fromstring(explanation._repr_svg_())
    assert len(picture.findall(f"{SVG}rect[@class='kernel']")) == 2
    assert {"matmul", "tanh", "sum", "read float32"} <= {each.text for each in picture.iter(f"{SVG}text")}
    assert explanation.to_svg() in explanation._repr_html_()


def test_the_picture_escapes_the_users_text():
    def function(x):
        return np.sort(x + 1)  # <script>&

    function.__name__ = '<img src="x">\0'
    picture = ElementTree.fromstring(fx.jit(function).explain(X).to_svg())
    assert {each.tag.removeprefix(SVG) for each in picture.iter()} == {"svg", "rect", "text", "path"}
    assert '<img src="x">' in (text := "".join(picture.itertext())) and "<script>&" in text


def test_the_picture_of_a_large_call_stays_small():
    assert len(fx.jit(lambda *arrays: sum(arrays)).explain(*[fx.Spec(9, "f4")] * 300).to_svg()) < 200_000


def mismatch(x, y):
    return np.tanh(x) + y


@pytest.mark.parametrize(
    ("call", "error", "last"),
    [
        (lambda: fx.jit(mismatch)(X, X.T), ValueError, "np.tanh(x) + y"),
        (lambda: fx.jit(mismatch).explain(X, X.T), ValueError, "np.tanh(x) + y"),
        (lambda: mismatch(fx.asarray(X), X.T), ValueError, "np.tanh(x) + y"),
        (lambda: fx.jit(lambda x: x << 1)(X), TypeError, "x << 1"),
        (lambda: fx.add(X, X.T), ValueError, "fx.add"),
        (lambda: fx.asarray(X).sum(5), np.exceptions.AxisError, "sum(5)"),
        (lambda: fx.asarray(X)[99], IndexError, "[99]"),
        (lambda: np.concatenate([fx.asarray(X), X.T]), ValueError, "concatenate"),
    ],
)
def test_errors_end_at_the_users_line(call, error, last):
    with pytest.raises(error) as raised:
        call()
    frames = traceback.extract_tb(raised.tb)
    assert {frame.filename for frame in frames} == {__file__} and last in frames[-1].line


def test_the_whole_traceback_is_there_on_request(monkeypatch):
    monkeypatch.setenv("FUSION_TRACEBACK", "full")
    with pytest.raises(ValueError) as raised:
        fx.add(X, X.T)
    assert traceback.extract_tb(raised.tb)[-1].filename != __file__


def test_the_public_names_are_documented():
    public = {name for name, value in vars(fx).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert sorted(fx.__all__) == sorted(public) and {"jit", "gelu", "conv2d", "QArray", "DeviceError"} <= public
    assert [name for name in public - {"newaxis"} if not getattr(fx, name).__doc__] == []
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    entries = "\n".join(line.split(" | ")[0] for line in reference.splitlines() if line.startswith("| `"))
    assert set(re.findall(r"`(\w+)[`(]", entries)) == public


def test_operators_have_their_own_help():
    assert str(inspect.signature(fx.gelu)) == "(x, approximate='none', *, device=None, to=None)"
    assert "axis" in inspect.signature(fx.sum).parameters
    for operator in (each for each in vars(fx).values() if type(each) is type(fx.add)):
        assert {"device", "to"} <= inspect.signature(operator).parameters.keys()
        assert "`device=`" in operator.__doc__ and "`to=" in operator.__doc__ and len(operator.__doc__) < 1500


def test_no_other_library_is_imported():
    program = """
import sys, numpy, fusion
import fusion._interop.calls
assert fusion.relu(numpy.ma.array([1.0, 2], mask=[0, 1])).tolist() == [1, None]
assert not {"pandas", "xarray", "dask", "torch", "pyopencl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_command_lists_devices(capsys):
    assert main(["devices"]) == 0
    shown = capsys.readouterr().out
    assert all(device.name in shown and device.model in shown for device in fx.devices()) and "float64" in shown


def test_the_command_shows_and_clears_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    cache.store("key", bytes(4096))
    (tmp_path / "notes.txt").write_text("the user's own")
    shown = subprocess.check_output([sys.executable, "-m", "fusion", "cache"], cwd=ROOT, text=True)
    assert str(tmp_path) in shown and "1 kernel, 4.0 KiB" in shown
    assert main(["cache", "clear"]) == 0 and os.listdir(tmp_path) == ["notes.txt"]
    monkeypatch.setenv("FUSION_CACHE_BYTES", "plenty")
    assert main(["cache", "show"]) == 1 and "FUSION_CACHE_BYTES" in capsys.readouterr().err


def test_a_spec_can_stand_for_a_matrix_to_invert():
    assert fx.validate(fx.jit(np.linalg.inv), fx.Spec((3, 3), "float64")) == fx.Spec((3, 3), "float64")


def test_a_read_only_destination_is_not_valid():
    assert not fx.is_supported(fx.add, np.ones(3), 1, out=np.broadcast_to(np.ones(3), 3))
