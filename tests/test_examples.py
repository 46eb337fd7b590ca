"""The examples give what their undecorated selves give, wholly in kernels, and run as commands."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusion as fx
from examples.command_line import outcome

FOLDER = Path(__file__).parents[1] / "examples"

# The jitted function, its most kernels, and the relative error that it is allowed.
EXAMPLES = {
    "image_preprocessing": ("preprocess", 1, 0),
    "option_pricing": ("price", 1, 1e-12),
    "adam_step": ("adam_step", 1, 0),
    "reaction_diffusion": ("simulate", 2, 0),  # the copies, and a step
    "vegetation_index": ("vegetation_index", 3, 1e-6),
}


def run(name, monkeypatch, *options):
    """The example's globals. With options, it is run as a command."""
    if name == "option_pricing":
        pytest.importorskip("scipy")
    monkeypatch.setattr(sys, "argv", [name, *options])
    if not options:
        return vars(importlib.import_module(f"examples.{name}"))
    monkeypatch.delitem(sys.modules, f"examples.{name}", raising=False)
    return runpy.run_module(f"examples.{name}", run_name="__main__")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_agrees_with_its_undecorated_self(device, name, monkeypatch):
    function_name, kernels, error = EXAMPLES[name]
    example = run(name, monkeypatch)
    plain = example[function_name].__wrapped__
    fused = fx.jit(plain, strict=True)
    for seed in range(2):
        arguments = example["make_arguments"](np.random.default_rng(seed), 75)
        expected = outcome(plain, arguments)
        assert len(np.unique(expected[0])) > 50
        for got, wanted in zip(outcome(fused, arguments), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=error, atol=error * np.nanmax(np.abs(wanted)), strict=True)
            assert got.flags.c_contiguous
    explanation = fused.explain(*arguments)
    assert len(explanation.kernels) <= kernels
    assert explanation.not_replayed is None or "a long loop" in explanation.not_replayed
    assert not explanation.fallbacks and not explanation.in_python


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_as_a_command(device, name, monkeypatch, capsys):
    run(name, monkeypatch, "--device", device, "--size", "75")
    output = capsys.readouterr().out
    assert f" on {fx.asarray([1]).device} " in output
    assert float(output.split("largest difference from NumPy: ")[1].split()[0]) < 1e-6


def test_an_unknown_device_is_a_usage_error(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run("adam_step", monkeypatch, "--device", "abacus")
    assert "abacus" in capsys.readouterr().err


def test_the_readme_lists_every_example_by_a_command_that_works():
    names = {path.stem for path in FOLDER.glob("*.py")} - {"command_line"}
    readme = (FOLDER / "README.md").read_text()
    assert {name for name in names if f"]({name}.py)" not in readme} == set()
    command = [sys.executable, "-m", "examples.adam_step", "--help"]
    assert "--device" in subprocess.run(command, cwd=FOLDER.parent, capture_output=True, text=True, check=True).stdout


def small_gpt(rng, width=96):
    shapes = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width), "ln_1": (width,), "ln_2": (width,)}
    shapes |= {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    shapes = {f"h.0.{name}": shape for name, shape in shapes.items()} | {"ln_f": (width,)}
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"{name}.bias": shape[-1] for name, shape in shapes.items()}
    named |= {"wte.weight": (300, width), "wpe.weight": (32, width)}
    return {
        name: rng.standard_normal(shape, np.float32) / (30 if "bias" in name else 1) for name, shape in named.items()
    }


@pytest.mark.parametrize("scheme", ["float32", "4-bit"])
def test_decoding_gives_numpys_tokens_from_a_few_records(scheme, monkeypatch):
    example = run("generate", monkeypatch)
    weights = example["prepared"](small_gpt(np.random.default_rng(0)), scheme)
    values, plain = {name: np.array(w) for name, w in weights.items()}, example["next_token"].__wrapped__
    step = fx.jit(plain, strict=True)
    expected = list(example["generate"](values, [5, 7, 11], 16, plain))
    assert list(example["generate"](weights, [5, 7, 11], 16, step)) == expected and len(set(expected)) > 3
    assert step._site._recordings <= 3
