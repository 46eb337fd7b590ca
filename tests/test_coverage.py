"""docs/coverage.md says what the code does."""

import functools
import operator
import re
from pathlib import Path

import numpy as np
import pytest

import fusion as fx
from fusion._array.registry import IMPLEMENTATIONS, name_of
from fusion._ops.special import FROM_SCIPY
from tests.snippets import arguments, assert_agrees, compiled

DOCUMENT = (Path(__file__).parents[1] / "docs" / "coverage.md").read_text()


def rows(heading):
    """The last cell of each row of the table under a heading."""
    section = DOCUMENT.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[-2].strip() for line in section.splitlines() if line.startswith("|")][2:]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def listed_after(label):
    return set(quoted(DOCUMENT.split(f"\n{label}: ")[1].splitlines()[0]))


def test_the_functions_are_those_in_the_registry():
    names = quoted(" ".join(rows("Fused functions")))
    documented = {functools.reduce(getattr, name.split("."), np) for name in names}
    methods = {getattr(np.ndarray, name) for name in listed_after("Methods")}
    syntax = {operator.getitem, operator.setitem, operator.pow, np._core.umath.clip}
    registered = {function for function in IMPLEMENTATIONS if function.__name__ not in FROM_SCIPY}
    assert sorted(map(name_of, documented ^ (registered - methods - syntax))) == []
    assert listed_after("From `scipy.special`") == {*FROM_SCIPY, "digamma"}


def test_the_methods_are_those_that_are_recorded():
    defined = {name for name in vars(fx.Array) if callable(getattr(np.ndarray, name, None)) and name[0] != "_"}
    recorded = {
        name
        for name in defined
        if getattr(np.ndarray, name) in IMPLEMENTATIONS or getattr(np, name, None) in IMPLEMENTATIONS
    }
    assert listed_after("Methods") == recorded


@pytest.mark.parametrize("example", quoted(" ".join(rows("Fused forms"))))
def test_fused_forms_do_not_fall_back(example):
    assert_agrees(example, strict=True)


@pytest.mark.parametrize("example", quoted(" ".join(rows("Fallbacks"))))
def test_fallbacks_are_right_and_are_reported(example):
    assert_agrees(example, strict=False)
    function, names = compiled(example)
    assert fx.jit(function).explain(*arguments(names)).fallbacks
    with pytest.raises(fx.UnsupportedError):
        fx.jit(function, strict=True)(*arguments(names))


def test_a_fallback_is_blamed_on_the_line_that_makes_it():
    def positive(x):
        picked = np.unique(x)
        return picked

    (fallback,) = fx.jit(positive).explain(np.arange(5.0)).fallbacks
    assert "picked = np.unique(x)" in str(fallback)
