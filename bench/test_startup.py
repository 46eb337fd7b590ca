"""From the start of a process to its first result, with a warm disk cache, beside jax.jit with its own.

pytest bench/test_startup.py --benchmark-columns=min,median [--device gpu]
"""

import importlib.util
import time

import pytest

from tests.processes import finish, start

ROUNDS = 3
FUNCTION = """
def head(x, y):
    return xp.clip(1.7 * xp.tanh(0.6 * (x - y)), -1, 1)
x = np.linspace(-2, 2, 1 << 16, dtype=np.float32)
result = np.asarray(jit(head)(x, x[::-1].copy()))
assert np.allclose(result, np.clip(1.7 * np.tanh(1.2 * x), -1, 1), atol=1e-5)
"""
SCRIPTS = {
    "numpy": "import numpy as np\nxp, jit = np, lambda function: function" + FUNCTION,
    "fusion": "import numpy as np\nfrom fusion import jit\nxp = np" + FUNCTION,
    "jax": "import numpy as np\nimport jax.numpy as xp\nfrom jax import jit" + FUNCTION,
}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return {
        "FUSION_CACHE_DIR": tmp_path_factory.mktemp("fusion"),
        "JAX_COMPILATION_CACHE_DIR": tmp_path_factory.mktemp("jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONDONTWRITEBYTECODE": "",
    }


def run(contestant, device, caches):
    """The seconds that a whole process takes."""
    if not importlib.util.find_spec(contestant):
        pytest.skip(f"{contestant} is not installed")
    platform, began = "" if device == "gpu" else "cpu", time.perf_counter()
    finish(start(SCRIPTS[contestant], prelude="", FUSION_DEVICE=device, JAX_PLATFORMS=platform, **caches))
    return time.perf_counter() - began


@pytest.mark.parametrize("peer", SCRIPTS)
def test_first_result(benchmark, device, caches, peer):
    benchmark.group = f"from the start of a process to its first result, {device}"
    benchmark.pedantic(run, (peer, device, caches), rounds=ROUNDS, warmup_rounds=1)


def test_it_takes_at_most_half_as_long_as_jax(caches):
    rounds = [[run(contestant, "cpu", caches) for contestant in ("fusion", "jax")] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    assert ours <= theirs / 2
