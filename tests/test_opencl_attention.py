"""Each tiling of attention on OpenCL. A device without tensor cores runs their twins."""

import numpy as np
import pytest

import fusion as fx
from fusion._plan import plan
from fusion.core.layout import contiguous
from fusion.core.products import Operand, Product, ProductKind
from fusion.gpu_kernels.attention import choice, tiles
from fusion.gpu_kernels.products.tilings import Limits
from tests.attention_reference import assert_close, heads, normal, reference, softmax
from tests.launches import best_backend

LARGE_GPU = Limits(48 << 10, 132, has_tensor_cores=True)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(choice, "is_quicker", lambda *args: True)
    with fx.use_device(best_backend().info.name):
        yield best_backend()
    plan._plan_of_fixed_sizes.cache_clear()


def use_tiling(monkeypatch, backend, tiling):
    if tiling.group_size > backend.group_size:
        pytest.skip("the device has no room for it")
    monkeypatch.setattr(tiles, "choose_tiling", lambda *args: tiling)


def check_causal(rows, keys, depth, width, dtype):
    """With a key that is NaN, an infinite value that the first rows do not see, and a row that sees nothing."""
    q, k, v = heads(rows, keys, depth, width, (2,), dtype)
    v[0, -1, 3], k[1, -2, 1] = np.inf, np.nan
    mask = normal((rows, keys))[0] > -1
    mask[-3], mask[-4, :-9] = False, False
    attend = fx.jit(lambda *args: fx.attention(*args, causal=True))
    assert_close(attend(q, k, v, mask), reference(q, k, v, mask, causal=True), dtype)
    (kernel,) = attend.explain(q, k, v, mask).kernels
    return kernel.source


@pytest.mark.parametrize(
    ("number", "columns", "dtype"), [(0, 64, "float32"), (1, 32, "float16"), (2, 32, "float64"), (4, 8, "float32")]
)
def test_tilings(backend, monkeypatch, number, columns, dtype):
    tiling = choice.VECTOR_TILINGS[number]._replace(columns=columns)
    use_tiling(monkeypatch, backend, tiling)
    assert "ldmatrix" not in check_causal(tiling.rows + 13, tiling.rows + 20, 19, 35 if number > 1 else 27, dtype)


@pytest.mark.parametrize(("own_rows", "depth", "width"), [(4, 32, 16), (2, 8, 24)])
def test_tensor_cores(backend, monkeypatch, own_rows, depth, width):
    is_ptx = backend.limits.has_tensor_cores
    warps, keys = (4, 64) if is_ptx else (2, 32)  # a simulator is slow
    rows = 8 * own_rows * warps
    use_tiling(monkeypatch, backend, choice.AttentionTiling(rows, keys, own_rows, 4, choice.padded(width, 16), True))
    assert "ldmatrix" in check_causal(rows + 5, rows + 11, depth, width, "float16")


def test_epilogues_layouts_and_lengths_that_vary(backend):
    def attend(packed, bias):
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        scores = q @ k[:, :1, ::-1].swapaxes(-1, -2) / np.sqrt(8) + bias
        return (softmax(scores) @ v * 3 + q).swapaxes(1, 2).copy()

    jitted = fx.jit(attend)
    for length in (17, 20, 35):
        args = normal((2, length, 3, 2, 8), (2, length, 1))
        assert_close(jitted(*args), attend(*args), "float32")
        assert [kernel.kind for kernel in jitted.explain(*args).kernels] == ["map", "attention"]  # v is widened


def products(batch, rows, keys, depth, dtype):
    def operand(*shape):
        return Operand(-1, np.dtype(dtype), contiguous((batch, *shape)))

    turned = operand(keys, depth)._replace(layout=operand(keys, depth).layout.transposed((0, 2, 1)))
    return (
        Product(ProductKind.MATMUL, (batch, rows, keys), operand(rows, depth), turned),
        Product(ProductKind.MATMUL, (batch, rows, depth), operand(rows, keys), operand(keys, depth)),
    )


def test_what_a_large_gpu_takes(monkeypatch):
    def takes(*sizes):
        return choice.is_worth_joining(*products(*sizes), LARGE_GPU, 256, 80 << 30)

    assert takes(32, 4096, 4096, 64, "float32") and takes(96, 32, 32, 32, "float32")
    assert not takes(1, 64, 4096, 64, "float32")
    assert takes(32, 16384, 16384, 60, "float16")
    assert takes(32, 4096, 4096, 64, "float16") and not takes(32, 4096, 4096, 60, "float16")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("local_bytes", "group_size"), [(48 << 10, 256), (32 << 10, 256), (16 << 10, 32), (8 << 10, 1)]
)
def test_a_tiling_fits_the_device(dtype, local_bytes, group_size):
    for depth in (8, 64, 128, 256):
        tiling = choice.choose_tiling(*products(8, 512, 512, depth, dtype), Limits(local_bytes, 8), group_size)
        assert tiling.group_size <= group_size and tiling.local_length * np.dtype(dtype).itemsize <= local_bytes
