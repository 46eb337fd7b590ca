"""Arrays of complex numbers, and views as another dtype, beside NumPy."""

import pickle

import numpy as np
import pytest

import fusion as fx
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

MOVES = """
zbig.T + zbig[::-1, ::-1].T, zbig[:, ::2] * 2, zbig[::3, ::9] - 1j, zx * zy[0] + x[:, :1], zv[3] + zx, zx[:0] * 1j
np.concatenate([zx, x, zy[:, ::-1]]), np.stack([zx, zy], -1) * 2
np.roll(zx, 2, 1) - np.pad(zx, 1, constant_values=1j)[2:, 2:]
zv[ids] * 2, zx[ids], zx[ids, ids], np.take_along_axis(zx, n % 7, 1), np.tile(zv, 2), np.triu(zx), np.diag(zv)
zx[1:] += zx[:-1]; zx[:, 0] = x[:, 1]; zy[::2, ::-3] = 1j; zy[mask] *= 2j; zx, zy
zx[abs(zx) < 1] = zx[abs(zx) < 1] ** 2 + (0.25 + 0.5j); zbig[:, ::5] = 0; zx, zbig
np.zeros(3, complex), np.full((2, 3), 1 - 2j) * x[0, :3], np.ones_like(zx), np.full_like(zv, 2), np.array([zv[0], 1j])
zx.astype(bool), n.astype("complex64"), half * 1j, n + 1j, mask * np.complex64(2j), np.complex128(zx[0, 0]), image * 1j
np.select([mask, x > 0], [zx, 1j], 2), np.where(mask, 1j, x)
np.isclose(zx, zy, 1), np.isclose(x, 1j, 1), np.isin(zx, zx[0])
np.add(zx, x, out=zy, where=mask), np.diff(zv), np.outer(zv, v), np.conj(zx), zx.conjugate(), x.conj() is x
nothing * 1j, (nothing + 1j).sum(0), (nothing + 1j).real, (nothing + 1j).prod(0), zx[:, :1].sum(1), zx[:, :1].argmax(1)
zx.max(), zx.min(0), zx.argmax(1), zx.round().argmin(), zx.any(0), zx.all(), np.count_nonzero(zx.round())
np.ptp(zv), zx.max(1, where=mask, initial=1j)
c = holes * 1j + y.round(); c.argmax(1), c.min(0), np.nanmax(c, 0), np.nanargmin(c, 0)
zv[ids] = zv[:6] * 2; zx[ids, 1:] += 1j; zy[ids, ids] = 2; np.put(zbig, ids * 7, zv[:6]); zv, zx, zy, zbig
np.add.at(zv, ids, 1j * v[:6]); np.subtract.at(zx, ids, zy[0]); zy.imag[ids] = 3; zv, zx, zy
"""

PARTS = """
zx.real, zx.imag, zx.T.imag[::-1], (zx * zy).real, np.real(zv[3]), zv[3].imag, np.imag(zx) * 2, x.real, x.imag
zx.real[1:] = x[:-1]; zx.imag *= 2; zy.imag = 3; zy.real[mask] = 0; zx, zy
c = np.empty(x.shape, "complex64"); c.real = x; c.imag = y; c
r = zv.real; zv *= 1j; r + 1, r
zv.real[:] = zv.imag[::-1]; zx.real[...], zx.imag[...] = zx.imag, zx.real; zv, zx
zv[:] = zv.imag; zx.imag[ids], zx.real.max(1), zv, np.take_along_axis(zx.imag, n % 7, 1)
"""

VIEWS = """
x.view("int32"), x.T.view("uint32") >> 23, (x * 2).view("int32") & 255, half.view("int16") + 1, n.view("float32")[0]
x.view("int32")[...] &= 0x7FFFFFFF; n.view("uint32")[1:] >>= 1; v[2].view("int32"), x, n
zx.view("float32"), zx.view("float32") * 2, zv.view("float64").reshape(-1, 2).sum(1)
(zx * 2).view("float32")[:, 3:8] + 1
v.view("complex64") * 1j, (cube[..., :2] + 1).view("complex128")
zx.view("int64") >> 3, zv.view("complex64").view("uint8") + 1
zx.view("float32")[1:, 2:6] *= 2; zy.view("float32")[:, 1::2] = x; v.view("complex64")[::2] *= 1j; zx, zy, v
n.view("uint8") + 1, n.view("int16")[:, ::2] * 2, n.view("uint8")[ids, ids], image.reshape(4, 18).view("uint16") + 1
w = image.reshape(-1).view("uint32"); w[1:] ^= w[:-1]; w[0] = 7; image, w, image.reshape(-1).view("uint64") // 3
n.view("uint8")[:, 3::4] = 1; zv.view("uint8")[16:48] = 0; zx.view("uint64")[0] = 0; n, zv, zx
mask.view("uint8") * 3, (x > 0).view("int8") - mask.view("int8"), (image & 1).view(bool) ^ True
c = (x > 0).view("uint8"); c += y > 0; c += 5; c * 2, c
n.view("uint8")[ids, 1:] = 1; np.add.at(v.view("complex64"), ids, 1j); n, v
b = x > 0; b.view("uint8")[0] = 1; b, ~b
x.view(), x[:, :1].view("uint8") + 1, n[:4, :6].copy()[:, 2:4].view("float64").view("int32") + 1, x.view("float32")
"""

ROUNDED = """
zbig.sum(), zbig.sum(0), zbig.mean(1), zx.var(), zbig.std(0, ddof=1), zx.mean(where=mask), x.sum(dtype="complex128")
(1 + zbig / 99).T[:9].prod() / 9, np.prod(zbig * mask[0, 0] * (zbig.real > 0))
zx.prod(1), zx.prod(0, initial=2j), zv.prod(), np.trace(zx), np.average(zx, 1, y * y), np.average(x, 0, zy)
c = holes + zx; np.nansum(c), np.nanmean(c, 0), np.nanvar(c, 0), np.nanstd(c, 0, ddof=1), np.nanprod(c, 1)
np.linalg.norm(zx), np.linalg.norm(zv, 1), np.linalg.norm(zx, np.inf, 1), np.linalg.norm(zv, 0), np.linalg.norm(zv, 3)
zv @ zv, np.vdot(zx, zy), np.vecdot(zx, zy), zbig @ zbig[0], zx[:4].T @ zy[1:], x[:, :2] @ zy[:2]
np.inner(zv, v), np.dot(zx, 2j)
np.einsum("ij,ij->i", zx, zy.conj())
np.einsum("ji,jk", zx[:3], zy[:3]), np.tensordot(zx, zy), zx.real @ zy.imag.T
np.convolve(zv, zv[:3]), np.correlate(zbig[0], zbig[1, :20], "same"), np.linalg.matrix_power(zx[:3, :3] / 2, 3)
np.gradient(zv), np.trapezoid(zx), np.polyval(zv[:4], v), np.cross(zx[:, :3], zy[:, :3]), np.sinc(zx / 4), np.angle(x)
np.exp(1j * image / 40), abs(zx) / abs(zx).max(1, keepdims=True), zx / np.linalg.norm(zx, axis=1, keepdims=True), 2**zx
"""

LEFT_TO_NUMPY = """
np.clip(zx, -1, 1j), np.sort(zv) * 2, abs(np.fft.fft(zx * 2)), np.linalg.inv(zx[:, :5]) * 2, np.real_if_close(x + 0j)
zbig @ zbig.T.conj() / 99, zbig[:4, :12] @ zbig[:24, :3].reshape(2, 12, 3) + 1, np.einsum("ij,kj", zbig, zbig) / 99
np.multiply.at(zv, ids, 1j); np.maximum.at(zx, ids, 0); np.add.at(zbig, (3, ids), 1j); zv, zx, zbig
zx[mask], zx[mask[:, 0]].real * 2, np.cumsum(zx, 1), np.cumprod(zv), np.maximum.accumulate(zv), np.nonzero(zx.round())
c = zx[mask]; c.imag[:] = 1; c.real.sum(), c.view("float32") + 1, c, zx.imag[mask], zv[zv.real > 0].conj()
np.median(zv), np.argsort(zv), np.partition(zv, 3)[3], np.searchsorted(np.sort(zv), 1j), np.interp(v, [0, 1], zv[:2])
zx.view("float32")[:, 1:4] = 0; zx
mask.view("uint8")[...] += 2; mask.view("uint8") + 1
image.reshape(-1)[1:9].view("uint32") + 1, x.view("S4")[0, 0] == b"a"
"""

ERRORS = """
zx // 2
np.floor(zx)
np.arctan2(zx, 1)
np.isposinf(zx)
x += zx; x
x[0, 0] = 1j; x
x.imag = 1; x
zv[zv]
x.view("float64")
x.T.view("uint8")
x[0, 0, ...].view("uint8")
np.broadcast_to(zv, (2, 12)).real[0] = 1; zv
"""


@pytest.mark.parametrize("snippets", [MOVES, PARTS, VIEWS], ids=["moves", "parts", "views"])
def test_numpys_bits_and_aliasing(device, snippets):
    assert_all(assert_agrees, snippets, device)


def test_reductions_products_and_formulas(device):
    assert_all(assert_agrees, ROUNDED, device, roundings=64)


def test_what_is_left_to_numpy():
    assert_all(assert_agrees, LEFT_TO_NUMPY, "cpu", roundings=64, strict=False)


def test_errors_are_numpys():
    assert_all(assert_raises_as_numpy, ERRORS, "cpu")


def test_a_product_of_matrices_is_a_kernel_on_a_device(device):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 20, 40)).astype(np.float32).view(np.complex64)
    multiply = fx.jit(lambda a, b: a[..., :9] @ b[0].T[:9].conj() + 1)
    np.testing.assert_allclose(multiply(a, b), a[..., :9] @ b[0].T[:9].conj() + 1, 1e-5, 1e-5)
    assert bool(multiply.explain(a, b).fallbacks) == (device == "cpu")


def test_long_reductions_are_shared_out(device):
    z = np.exp(1j * np.random.default_rng(0).normal(size=600_001)).astype(np.complex64).round(2)
    assert fx.jit(lambda z: z.argmax(), strict=True)(z) == z.argmax()
    z = np.resize(np.array([1e30j, 1e-30j, -1, 1j], np.complex64), 4001)  # any share of which overflows
    np.testing.assert_allclose(fx.jit(lambda z: z.prod(), strict=True)(z), z.prod(), 1e-3)


@pytest.mark.parametrize("kind", [complex, np.complex64, float])
def test_a_number_may_vary(kind, recordings):
    def step(z, c):
        return z * z + c * np.conj(c) * 1j - c.imag + np.where(z.real > 0, c, 1j) * abs(z) ** 2 + z ** (c / 64 + 0.3)

    jitted, z = fx.jit(step, strict=True), np.linspace(-1, 1j, 9, dtype=np.complex64)
    for n in range(12):
        c = kind(n / 8 if kind is float else complex(n / 8, 1 - n))
        np.testing.assert_allclose(jitted(z, c), step(z, c), 1e-5, strict=True)
    assert len(recordings) <= 2


def test_the_sign_of_a_numbers_zero_is_not_forgotten():
    root = fx.jit(lambda z, c: np.sqrt(np.full_like(z, c)) * np.full(1, [c][0]).size, strict=True)
    for c in (complex(-4, 0.0), complex(-4, -0.0)):
        assert root(np.zeros(2, complex), c)[0] == np.sqrt(c)


def test_a_cast_that_discards_imaginary_parts_warns(device):
    z = np.array([1 + 2j, 3j], np.complex64)
    for function, argument in (
        (fx.jit(lambda z: (z * 2).astype("f4")), z),
        (lambda z: z.astype("f4") * 2, fx.array(z)),
    ):
        with pytest.warns(np.exceptions.ComplexWarning):
            assert function(argument).tolist() == [2, 0]


def test_a_view_as_another_dtype_crosses_every_border(device):
    z = np.arange(12, dtype=np.float32).view(np.complex64)
    a = fx.array(z)
    double = fx.jit(lambda part: (np.multiply(part, 2, out=part), part.view("int32")))
    (part, bits), expected = double(a.imag), double(z.imag)
    np.testing.assert_array_equal(a, z)
    a *= 2
    z *= 2
    for copy in (part, part.to_device("cpu"), pickle.loads(pickle.dumps(part)), np.from_dlpack(part), part.copy()):
        np.testing.assert_array_equal(copy, expected[0], strict=True)
    np.testing.assert_array_equal(bits, expected[1], strict=True)
    assert (part.strides, part.itemsize, part[1].item(), complex(a[1])) == ((8,), 4, z.imag[1], z[1])
    np.trim_zeros(a.real)[0] = 7  # NumPy's own function, which gives a view
    assert a[1].real == 7


def test_a_view_sees_the_bytes_that_the_caller_has(device):
    swapped = np.arange(6, dtype=">u4")
    np.testing.assert_array_equal(fx.jit(lambda x: x[1:].view("u1") + 1)(swapped), swapped[1:].view("u1") + 1)
    with pytest.raises(ValueError, match="contiguous"):
        fx.jit(lambda x: x.view("u1") + 1)(np.arange(12, dtype="u4")[::2])


def test_views_take_sizes_that_vary(recordings):
    def function(z):
        z.imag[1:] *= 2
        return z.real + z.view("f8")[:, ::2], z.view("u1") + 1, z.view("f8").sum(1)

    jitted = fx.jit(function, strict=True)
    for n in range(5, 15):
        z = np.arange(2.0 * n * (n + 3)).view(complex).reshape(n, -1)
        for got, wanted in zip(jitted(z.copy()), function(z), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert len(recordings) <= 3
