"""One NumPy function, made ready to run by each peer."""

import time
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import fusion as fx
from bench.numexpr_forms import FORMS


class Contestant(NamedTuple):
    function: Callable
    upload: Callable = np.asarray
    wait: Callable = lambda result: None
    download: Callable = np.asarray


def info(device):
    name = fx.asarray(0, device=device).device
    return next(each for each in fx.devices() if each.name == name)


def _with_modules(function, **modules):
    """The same code, with a peer's modules for `np` and `special`."""
    return types.FunctionType(function.__code__.replace(), {**function.__globals__, **modules})


def _like(module, **changes):
    stand_in = types.ModuleType(f"{module.__name__}_as_numpy")
    vars(stand_in).update(vars(module), **changes)
    return stand_in


def _host_only(device):
    if info(device).type == "gpu":
        pytest.skip("this peer has no GPU")


def enter_fusion(function, device):
    jitted = fx.jit(function, device=device, strict=True)
    if device == "cpu":
        return Contestant(jitted)
    return Contestant(jitted, lambda values: fx.asarray(values, device=device), lambda result: fx.synchronize())


def enter_numpy(function, device):
    _host_only(device)
    return Contestant(function)


def enter_numexpr(function, device):
    _host_only(device)
    numexpr = pytest.importorskip("numexpr")
    if function.__name__ not in FORMS:
        pytest.skip("numexpr cannot express this workload")
    return Contestant(lambda *args: FORMS[function.__name__](numexpr.evaluate, *args))


def enter_jax(function, device):
    jax, special = pytest.importorskip("jax"), pytest.importorskip("jax.scipy.special")
    jax.config.update("jax_enable_x64", True)
    target = jax.devices(info(device).type)[0]
    jitted = jax.jit(_with_modules(function, np=_like(jax.numpy, ascontiguousarray=lambda x: x), special=special))
    return Contestant(jitted, lambda values: jax.device_put(values, target), jax.block_until_ready)


def enter_torch(function, device):
    torch = pytest.importorskip("torch")
    names = {
        "astype": lambda x, dtype: x.to(dtype),
        "ascontiguousarray": lambda x: x.contiguous(),
        "transpose": torch.permute,
        "max": torch.amax,
    }
    translated = _with_modules(function, np=_like(torch, **names), special=torch.special)
    jitted = torch.compile(translated, dynamic=False, fullgraph=True)
    if info(device).type == "cpu":
        return Contestant(jitted, torch.from_numpy)
    return Contestant(
        jitted,
        lambda values: torch.from_numpy(values).cuda(),
        lambda _: torch.cuda.synchronize(),
        lambda t: t.cpu().numpy(),
    )


CONTESTANTS = {
    "fusion": enter_fusion,
    "numpy": enter_numpy,
    "numexpr": enter_numexpr,
    "jax": enter_jax,
    "torch": enter_torch,
}


def measure(benchmark, contestant, args, queued):
    """Time batches of calls, each about 10 ms long. With `queued`, only the last call of a batch is waited for."""
    function, _, wait, _ = contestant

    def batch(calls):
        for _ in range(calls):
            result = function(*args)
            if not queued:
                wait(result)
        wait(result)

    batch(1)
    time.sleep(0.05)  # lets the previous contestant's threads stop spinning
    start = time.perf_counter()
    batch(1)
    seconds = time.perf_counter() - start
    calls = max(1, min(2000, int(0.01 / seconds)))
    benchmark.extra_info.update(calls=calls)
    benchmark.pedantic(batch, (calls,), rounds=max(1, min(11, int(0.15 / seconds))))
