"""Fourier transforms: VkFFT's on an OpenCL device where pyvkfft is installed, and otherwise NumPy's."""

import numpy as np
import pytest

import fusion as fx
from fusion.gpu_kernels import transforms
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

TRANSFORMS = """
np.fft.fft(zx * 2), np.fft.ifft(zx, norm="ortho") + 1, np.fft.fft(f, 4, 0), np.fft.ifft(n, 9, norm="forward"), zx
np.fft.rfft(x), np.fft.irfft(zx), np.fft.irfft(zv, 7), np.fft.irfft(zv[:3], 12), np.fft.rfft(v, 16), np.fft.irfft(x, 1)
np.fft.ifft2(np.fft.fft2(zx) * zy), np.fft.fftn(cube), np.fft.fft2(cube, (2, 7), (2, 0)), np.fft.fft(zx[:, :1])
np.fft.irfft2(np.fft.rfft2(x), x.shape), np.fft.rfftn(cube, axes=(2, 1)), np.fft.irfftn(zx.T), np.fft.ifftn(zv[None])
np.fft.fftn(cube.reshape(2, 2, 6, 3)), np.fft.fft(np.broadcast_to(zv[0], (2, 12))), np.fft.fft(zx.imag[::-1])
"""
ERRORS = """
np.fft.fft(x, 0)
np.fft.fft(x, axis=2)
np.fft.fft(x, norm="none")
np.fft.rfft(zx)
np.fft.irfft(zx[:, :1])
np.fft.fft2(v)
np.fft.fftn(x, (2,), (0, 1))
"""


@pytest.fixture
def vkfft(device):
    if device == "cpu" or transforms.library() is None:
        pytest.skip("this needs an OpenCL device and pyvkfft")


@pytest.mark.parametrize("snippet", TRANSFORMS.strip().splitlines(), ids=range(5))
def test_transforms_are_kernels(vkfft, snippet):
    assert_agrees(snippet, roundings=100)


def test_errors_are_numpys(vkfft):
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


@pytest.mark.parametrize(("length", "dtype"), [(1 << 16, "complex64"), (1009, "complex128")])
def test_long_and_prime_lengths(vkfft, length, dtype):
    z = np.random.default_rng(0).normal(size=(3, 2 * length)).view(complex).astype(dtype)
    a, true = fx.asarray(z), np.fft.fft(z.astype(complex))
    spectrum = np.fft.fft(a)
    back = np.fft.ifft(spectrum)
    bound = np.finfo(dtype).eps * np.log2(length)
    assert np.linalg.norm(np.asarray(back) - z) <= 2 * bound * np.linalg.norm(z)
    assert np.linalg.norm(np.asarray(spectrum) - true) <= bound * np.linalg.norm(true)
    assert np.array_equal(a, z)


def test_sizes_may_vary(vkfft):
    smooth = fx.jit(lambda x: np.fft.irfft(np.fft.rfft(x) * 0.5), strict=True)
    for rows in (2, 3, 4, 3):
        x = np.random.default_rng(rows).normal(size=(rows, 16))
        np.testing.assert_allclose(smooth(x), x / 2, atol=1e-14)


@pytest.mark.parametrize("missing", ["library", "plan_for"])
def test_numpy_transforms_what_vkfft_does_not(device, missing, monkeypatch):
    monkeypatch.setattr(transforms, missing, lambda *args: None)
    z = np.exp(1j * np.arange(8, dtype=np.float32))
    function = fx.jit(lambda z: abs(np.fft.fft(z * 2)))
    np.testing.assert_allclose(function(z), abs(np.fft.fft(z * 2)), 1e-6)
    assert len(function.explain(z).fallbacks) == 1
    assert isinstance(np.fft.fft(fx.asarray(z)), fx.Array)
