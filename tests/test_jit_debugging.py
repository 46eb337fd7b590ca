"""What tracebacks, debuggers, `strict` and `explain` tell about a jitted function is true."""

import bdb
import traceback
import types

import numpy as np
import pytest

import fusion as fx
from tests.processes import python

X = np.linspace(0, 1, 12, dtype=np.float32)


def gather(x, ids, log):
    scaled = x * 2
    log.append(1)
    shifted = scaled + 1
    return shifted[ids] * 3


def test_a_traceback_has_the_users_lines_names_and_values(device):
    function = fx.jit(gather)
    function(X, np.array([0]), [])
    with pytest.raises(IndexError) as raised:
        function(X, np.array([99]), [])
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "gather", "return shifted[ids] * 3")
    variables = raised.traceback[-1].frame.f_locals
    for name, expected in {"scaled": X * 2, "shifted": X * 2 + 1}.items():
        assert type(variables[name]) is np.ndarray and (variables[name] == expected).all()


def test_a_breakpoint_stops_a_warm_function_at_its_line():
    def function(x):
        y = x * 2
        return y + 1

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is function.__code__:
                seen.append(dict(frame.f_locals))
            self.set_continue()

    seen, jitted, debugger = [], fx.jit(function), Debugger()
    jitted(X)
    debugger.set_break(__file__, function.__code__.co_firstlineno + 2)
    try:
        debugger.runcall(lambda: jitted(X))
    finally:
        debugger.clear_all_breaks()
    (variables,) = seen
    assert variables.keys() == {"x", "y"} and (variables["y"] == X * 2).all()


def test_the_environment_can_switch_jit_off():
    script = """
function = fx.jit(lambda x: x * 2, strict=True)
print(function(np.ones(3)).sum(), fx.stats().launches)
os.environ["FUSION_DISABLE_JIT"] = "0"
print(function(np.ones(3)).sum(), fx.relu(np.ones(3)).sum(), fx.stats().launches)
"""
    assert python(script, FUSION_DISABLE_JIT=1) == ["6.0", "0", "6.0", "3.0", "1"]


def test_a_method_with_a_counter_has_kernels():
    def step(self):
        self.u += np.tanh(self.u) * 0.1
        self.time += 1

    model, function = types.SimpleNamespace(u=X.copy(), time=0), fx.jit(step, strict=True)
    explanation = function.explain(model)
    assert len(explanation.kernels) == 1 and explanation.not_replayed.line == "self.time += 1"
    before = fx.stats().launches
    function(model)
    assert fx.stats().launches == before + 1


def test_strict_lets_a_long_loop_without_arrays_be():
    def count(x, log):
        for n in range(2000):
            log.append(n)
        return x * 2

    assert (fx.jit(count, strict=True)(X, []) == X * 2).all()


def doubling(x):
    yield x * 2


async def doubled(x):
    return x * 2


@pytest.mark.parametrize("function", [doubling, doubled])
def test_strict_refuses_a_generator_or_a_coroutine_at_its_own_line(function):
    with pytest.raises(fx.UnsupportedError, match=f"def {function.__name__}"):
        fx.jit(function, strict=True)(X)


def test_explain_begins_with_what_to_act_on():
    def solve(x):
        for n in range(2000):
            x = np.tanh(x) * 0.5 + 1
            if n % 500 == 0:
                print(end="")
        return np.unique(x) * 2

    explanation = fx.jit(solve).explain(X)
    heading, compiled, not_fused, *rest = str(explanation).splitlines()
    assert heading.startswith("solve:") and "compiled:" in compiled and len(rest) < 20
    assert "return np.unique(x) * 2" in not_fused and "depends on the data" in not_fused
    (step,) = [kernel for kernel in explanation.kernels if "tanh" in kernel.operations]
    assert (__file__, solve.__code__.co_firstlineno + 2) in step.lines
