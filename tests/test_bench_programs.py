"""The benchmarks of whole programs can be run."""

import importlib
import inspect
import math

import numpy as np
import pytest

from bench import figures, report
from bench.processes import ROOT
from bench.programs import KINDS
from bench.programs.__main__ import main
from bench.programs.race import check

pytest.importorskip("scipy")


@pytest.mark.parametrize("file", [file for files in KINDS.values() for file in files])
def test_each_program_gets_arguments_that_fit_it(file):
    programs = importlib.import_module(f"bench.programs.{file}").PROGRAMS
    assert programs
    for function, make in programs.items():
        bound = inspect.signature(function).bind(*make(np.random.default_rng(0)))
        assert any(hasattr(each, "shape") for each in bound.args)


def test_the_runner_checks_and_times_a_program(capsys):
    assert main(["effects", "trimmed", "--device", "cpu"]) == 0
    _, row, summary = capsys.readouterr().out.splitlines()
    name, *cells = row.split()
    assert name == "trimmed" and len(cells) == 5
    assert summary.startswith(f"0 failed; lead: geometric mean {cells[2]}, worst {cells[2]};")


def test_a_program_that_fails_is_reported(capsys):
    assert main(["effects", "trimmed", "--device", "abacus"]) == 1
    assert "1 failed" in capsys.readouterr().out


def test_an_unknown_program_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["loops", "trimmed"])
    assert "no program 'trimmed'" in capsys.readouterr().err


@pytest.mark.parametrize("got", [np.array([1.1, np.inf]), np.float32([1, np.inf]), [1.0, np.inf]])
def test_a_wrong_result_is_noticed(got):
    with pytest.raises(AssertionError):
        check([got], [np.array([1.0, np.inf])])


def test_a_suite_replaces_only_its_own_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "RESULTS", tmp_path)
    monkeypatch.setenv(figures.LOG, str(tmp_path / "log"))
    figures.record("sum", {"fusion": 0.002, "torch": math.nan})
    figures.record("sum", {"numpy": 0.001})
    figures.keep("Abacus", "networks", {"old": {"fusion": 1}}, {})
    figures.keep("Abacus", "attention", {"kept": {"fusion": 1}}, {})
    figures.keep("Abacus", "networks", figures.recorded(tmp_path / "log"), {})
    page = report.page(figures.machines())
    assert "| `sum` | 1.00 | 2.00 | 0.50 |" in page and "`sum`: 0.50 of NumPy" in page
    assert "`kept`" in page and "`old`" not in page


def test_the_published_figures_are_those_of_the_results():
    machines, readme = figures.machines(), (ROOT / "README.md").read_text(encoding="utf-8")
    assert (ROOT / "docs" / "performance.md").read_text(encoding="utf-8") == report.page(machines)
    assert readme == report.readme(readme, machines)
