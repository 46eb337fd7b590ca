"""`fusion` as a namespace of the array API standard. The reference is `array-api-strict`."""

# ruff: noqa: E501

import inspect
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusion as fx
from fusion._array import calls
from tests.snippets import assert_agrees, assert_all, inputs
from tests.sources import run_source

strict = pytest.importorskip("array_api_strict")

_OF_STRICT_ALONE = re.compile("Device|.*(strict_flags|StrictFlags)")
NAMES = [name for name in strict.__all__ if not _OF_STRICT_ALONE.fullmatch(name)]
NAMES += [f"linalg.{name}" for name in (*strict.linalg.__all__, "eig", "eigvals")]
NAMES += [f"fft.{name}" for name in strict.fft.__all__]
DTYPES = list(strict.__array_namespace_info__().dtypes())

UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag isfinite isinf
isnan log log10 log1p log2 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square tan
tanh trunc""".split()  # noqa: SIM905
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum minimum
multiply nextafter not_equal pow remainder subtract""".split()  # noqa: SIM905
REDUCING = """all any argmax argmin argsort count_nonzero cumulative_prod cumulative_sum diff max mean min prod sort std
sum var linalg.vector_norm""".split()  # noqa: SIM905

MAKING = """
    xp.asarray(3), xp.asarray(2.5), xp.asarray(True), xp.asarray([[1, 2]], dtype=xp.uint8, device=x.device)
    xp.asarray(x, copy=True), xp.asarray(x, dtype=xp.float64), xp.asarray(xp.sum(n), copy=False)
    xp.asarray(np.arange(3.0), device=x.device), xp.from_dlpack(np.arange(3)), xp.from_dlpack(x, device=x.device)
    xp.arange(5), xp.arange(2), xp.arange(0), xp.arange(1, stop=9, step=2, dtype=xp.int8, device=x.device)
    xp.arange(0.5, 3), xp.linspace(0, 1, num=5), xp.linspace(0, 1, 4, dtype=xp.float32, device=x.device, endpoint=False)
    xp.zeros(3), xp.zeros(()), xp.zeros((0, 2), dtype=xp.int16), xp.ones(shape=(2, 3), dtype=xp.bool, device=x.device)
    xp.full(2, 7), xp.full((2, 1), 0.5), xp.full(shape=(), fill_value=True), xp.full(3, 1, dtype=xp.float32)
    xp.empty((2, 3), device=x.device)[:0, :], xp.empty_like(x, dtype=xp.int8, device=x.device)[:0, :]
    xp.eye(3), xp.eye(2, 4, k=1, dtype=xp.int32, device=x.device), xp.eye(0), xp.eye(3, 1, k=-2, dtype=xp.bool)
    xp.zeros_like(n), xp.ones_like(x, dtype=xp.uint8, device=x.device), xp.full_like(x, fill_value=2), xp.ones_like(x[0, 0])
    xp.meshgrid(v, v[:3]), xp.meshgrid(v, v[:3], indexing="ij"), xp.tril(x, k=-1), xp.triu(cube, k=1)
    xp.astype(x, xp.int32), xp.astype(n, xp.bool, copy=False, device=x.device), xp.astype(x, xp.float32, copy=False) is x
    xp.can_cast(n, xp.int64), xp.can_cast(xp.int64, xp.int8), xp.result_type(x, xp.float64, 1) == xp.float64
    xp.isdtype(n.dtype, ("bool", "integral")), xp.isdtype(x.dtype, xp.float32), xp.broadcast_shapes((3, 1), (2,))
    i = xp.finfo(x); i.bits, i.eps, i.max, i.min, i.smallest_normal, i.dtype == xp.float32, xp.finfo(xp.complex128).eps
    i = xp.iinfo(n); i.bits, i.max, i.min, i.dtype == xp.int32, xp.iinfo(xp.uint64).max
    xp.e, xp.pi, xp.inf, xp.nan != xp.nan, xp.newaxis, xp.__array_api_version__
"""

ARRANGING = """
    xp.broadcast_arrays(x, x[:, :1]), xp.broadcast_to(v, shape=(2, 12)), xp.concat([x, y], axis=1), xp.concat((x, v), axis=None)
    xp.expand_dims(x, axis=-1), xp.expand_dims(x, (0, 2)), xp.squeeze(x[:1, :], axis=0), xp.flip(cube, axis=(0, 2)), xp.flip(v)
    xp.moveaxis(cube, (0, 1), (2, 0)), xp.permute_dims(cube, axes=(1, 0, 2)), xp.matrix_transpose(cube)
    xp.repeat(x, 2, axis=1), xp.repeat(ids, abs(ids)), xp.tile(v, (2, 2)), xp.roll(x, shift=(1, -2), axis=(0, 1)), xp.roll(x, 3)
    xp.reshape(x, shape=(-1,), copy=True), xp.reshape(x, (7, 5), copy=False), xp.stack([x, y], axis=-1), xp.unstack(x, axis=1)
    xp.take(v, ids), xp.take(x, ids, axis=1), xp.take_along_axis(x, xp.argsort(y), axis=-1)
    xp.where(mask, x, 0), xp.where(mask, 1, n), xp.clip(x, min=0), xp.clip(n, -1, max=2), xp.clip(x, max=y), xp.clip(x)
    xp.nonzero(mask), xp.isin(n, ids, invert=False), xp.isin(3, ids), xp.count_nonzero(n, axis=(0, 1), keepdims=True)
    s = xp.sort(v); xp.searchsorted(s, x), xp.searchsorted(v, v, side="right", sorter=xp.argsort(v)), xp.searchsorted(s, 0.0)
    xp.sort(n, axis=0, descending=True, stable=False), xp.argsort(n, descending=True), xp.argsort(n, axis=0, stable=True)
    xp.unique_all(n), xp.unique_counts(n), xp.unique_inverse(n), xp.unique_counts(holes).counts
    xp.unique_values(n) if xp is fx else xp.sort(xp.unique_values(n)), xp.unique_values(holes).shape
    xp.cumulative_sum(n, axis=1, dtype=xp.int16, include_initial=True), xp.cumulative_prod(v, include_initial=True)
    xp.sum(n, axis=(0, 1), dtype=xp.int16, keepdims=True), xp.prod(x, axis=0, dtype=xp.float64), xp.sum(nothing)
    xp.std(x, axis=1, correction=1, keepdims=True), xp.var(x, correction=0.5), xp.mean(cube, axis=(0, -1))
    xp.argmax(x, axis=0, keepdims=True), xp.min(holes, axis=1), xp.all(nothing), xp.any(mask, axis=())
    xp.diff(x, axis=0, n=2, prepend=y, append=y[:1, :])
    xp.matmul(x, y.T), xp.tensordot(x, y, axes=((0,), (0,))), xp.vecdot(x, y, axis=-2), v @ v
"""

METHODS = """
    x.ndim, x.shape, x.size, x.dtype == xp.float32, x.T, cube.mT, x.to_device(x.device, stream=None), list(ids)
    bool(x[0, 0]), int(n[0, 0]), float(x[0, 0]), complex(x[0, 0]), range(xp.max(n)), np.from_dlpack(x).tolist()
    x[0, 0], x[..., None, ::-2], x[mask], x[mask[:, 0]], x[ids, ids], xp.sum(x)[()], xp.sum(x)[None], xp.sum(x)[xp.any(mask)]
    x[mask] = 0; x[0, ...] = y[1, :]; y[:, 0] = xp.max(x); x, y
    s = xp.sum(n); s[s > 0] = 3; t = xp.max(x); t[...] = 1; u = x[0, 0]; u[()] = 9; s, t, u, x
    z = x; z += y; z *= 2; z /= 4; z -= 1; n //= 2; n %= 3; n <<= 2; n |= 1; n ^= 2; n &= 7; n >>= 1; n **= 2; x, n
    -x, +x, abs(x), ~n, 2 - x, 2 / x, 2**x, 7 // (n | 1), 7 % (n | 1), 1 << abs(n), x < 0, 1 == n, True & mask
"""

LINALG = """
    xp.linalg.cholesky(spd), xp.linalg.cholesky(spd, upper=True), xp.linalg.inv(spd), xp.linalg.solve(spd, x), xp.linalg.solve(spd, v[:5])
    xp.linalg.det(spd), xp.linalg.slogdet(spd), xp.linalg.slogdet(cube[:, :3, :]), xp.linalg.eigh(spd), xp.linalg.eigvalsh(spd)
    xp.linalg.qr(x), xp.linalg.qr(x.T, mode="complete"), xp.linalg.svd(x), xp.linalg.svd(cube, full_matrices=False), xp.linalg.svdvals(x)
    xp.linalg.pinv(x), xp.linalg.pinv(x, rtol=0.5), xp.linalg.pinv(spd[:, :1] * spd[:1, :]), xp.linalg.matrix_rank(x), xp.linalg.matrix_rank(cube, rtol=0.5)
    [xp.linalg.matrix_power(spd, k) for k in (-2, 0, 1, 2, 3, 5)], xp.linalg.matrix_power(cube[:, :3, :], 4)
    [xp.linalg.matrix_norm(x, ord=k) for k in ("fro", "nuc", 1, -1, 2, -2, xp.inf, -xp.inf)], xp.linalg.matrix_norm(cube, keepdims=True)
    [xp.linalg.vector_norm(cube, axis=(0, 2), keepdims=True, ord=k) for k in (0, 1, 3, -1, xp.inf)]
    xp.linalg.cross(cube, cube[:1, :1, :]), xp.linalg.cross(x[:3, :], y[:3, :], axis=-2), xp.linalg.outer(v, v[:2])
    xp.linalg.diagonal(cube, offset=1), xp.linalg.trace(cube, offset=-1), xp.linalg.trace(n, dtype=xp.int16), xp.linalg.matrix_transpose(x)
    xp.linalg.matmul(x, y.T), xp.linalg.tensordot(x, y.T, axes=1), xp.linalg.vecdot(x, y, axis=-1)
    xp.fft.fftfreq(5), xp.fft.rfftfreq(6, d=0.5, dtype=xp.float32, device=x.device), xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=1)
"""

COMPLEX = """
    xp.asarray(1j), xp.zeros(2, dtype=xp.complex64), xp.full(2, 1j), xp.linspace(0, 1j, 3), xp.astype(x, xp.complex64), x * 1j
    xp.fft.fft(x * 1j), xp.fft.ifft(x + 0j, n=4, axis=0, norm="ortho"), xp.fft.fftn(cube + 1j), xp.fft.ifftn(x + 1j, s=(3,), axes=(0,))
    xp.fft.rfft(x, n=8), xp.fft.irfft(x + 1j, norm="forward"), xp.fft.rfftn(cube, axes=(0, 2)), xp.fft.irfftn(x + 1j)
    xp.fft.hfft(x + 1j, n=5), xp.fft.ihfft(x, axis=0), xp.fft.fftshift(x + 1j, axes=(0,))
    xp.linalg.eig(spd), xp.linalg.eigvals(spd), xp.linalg.eigvals(cube[:, :3, :]), xp.linalg.det(spd * 1j)
    z = x + 1j * y; xp.vecdot(z, z), z @ z.T, xp.linalg.matrix_norm(z, ord=1), xp.linalg.trace(z), xp.linalg.outer(z[0, :], z[1, :])
"""


def found(namespace, name):
    for part in name.split("."):
        namespace = getattr(namespace, part)
    return namespace


def function_of(snippet):
    data = inputs()
    data["spd"] = data["x"] @ data["x"].T / 7 + np.eye(5, dtype=np.float32)
    names = [name for name in data if name == "x" or re.search(rf"(?<![\w\".]){name}\b", snippet)]
    *statements, last = snippet.split("; ")
    lines = [f"def snippet({', '.join(names)}):", "xp = x.__array_namespace__()", *statements, f"return {last}"]
    scope = {"np": np, "fx": fx, "__name__": "snippet"}
    run_source("\n    ".join(lines), scope)
    return scope["snippet"], [data[name] for name in names]


def assert_same(actual, expected, device):
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple) == isinstance(expected, tuple)
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, device)
    elif hasattr(expected, "__array_namespace__"):
        assert isinstance(actual, fx.Array) and actual.device == device and actual.__array_namespace__() is fx
        wanted = np.from_dlpack(expected)
        if wanted.dtype.kind in "fc":
            tolerance = 100 * np.finfo(wanted.dtype).eps
            assert_allclose(np.asarray(actual), wanted, tolerance, tolerance, strict=True)
        else:
            assert_array_equal(np.asarray(actual), wanted, strict=True)
    else:
        assert type(actual) is type(expected) and actual == expected


def assert_conforms(snippet, jitted=False):
    function, values = function_of(snippet)
    expected = function(*(strict.asarray(each, copy=True) for each in values))
    actual = (fx.jit(function) if jitted else function)(*map(fx.asarray, values))
    assert_same(actual, expected, fx.asarray(0).device)


@pytest.mark.parametrize("snippets", [MAKING, ARRANGING, METHODS, LINALG, COMPLEX], ids=range(5))
@pytest.mark.parametrize("jitted", [False, True], ids=["lazily", "jit"])
def test_results_are_those_of_the_reference(snippets, jitted, device):
    assert_all(assert_conforms, snippets, device, jitted=jitted)


def test_every_name_of_the_standard_is_tested():
    used = set(re.findall(r"xp\.([\w.]+)", MAKING + ARRANGING + METHODS + LINALG + COMPLEX))
    untested = set(NAMES) - used - {*UNARY, *BINARY, *REDUCING, *DTYPES}
    assert untested == {"fft", "linalg", "__array_namespace_info__", "__version__"}


def test_every_call_that_the_standard_allows_fits_our_signature():
    for name in NAMES:
        ours, theirs = found(fx, name), found(strict, name)
        if inspect.isfunction(theirs) and (ours is not found(np, name) or name == "isdtype"):
            parameters = inspect.signature(theirs).parameters.values()
            for by_keyword in ({"KEYWORD_ONLY"}, {"KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"}):
                keywords = {each.name: None for each in parameters if each.kind.name in by_keyword}
                inspect.signature(ours).bind(*[None] * (len(parameters) - len(keywords)), **keywords)


def test_an_array_has_the_attributes_of_the_standard():
    wanted = [name for name in dir(strict.asarray(0)) if name[0] != "_" or name.endswith("__")]
    assert [
        name for name in wanted if not hasattr(fx.Array, name) and name not in ("__dict__", "__annotations__")
    ] == []


def outcomes(function, *dtypes, number=()):
    """The reference's result, if the standard defines one, and ours."""
    values = [np.array([1, 3, 2]).astype(dtype) for dtype in dtypes]
    try:
        with np.errstate(all="ignore"):
            expected = function(strict, *map(strict.asarray, values), *number)
    except TypeError:
        return []
    return [(function(fx, *map(fx.asarray, values), *number), expected)]


def test_dtypes_follow_the_standard(device):
    """Nothing is computed, so that every pair of dtypes can be tried."""
    dtypes = list(fx.__array_namespace_info__().dtypes())
    for name in (*UNARY, *REDUCING, *BINARY):

        def call(xp, *operands, name=name):
            return found(xp, name)(*operands)

        results = []
        for first in dtypes:
            if name not in BINARY:
                results += outcomes(call, first)
                continue
            results += [pair for second in dtypes for pair in outcomes(call, first, second)]
            results += [pair for number in (True, 2, 2.5, 1j) for pair in outcomes(call, first, number=[number])]
        assert results, name
        for actual, expected in results:
            assert (actual.dtype, actual.shape) == (np.from_dlpack(expected).dtype, expected.shape), name
            assert isinstance(actual, fx.Array)


def test_elementwise_values(device):
    ints = [name for name in (*UNARY, *BINARY) if name.startswith("bitwise")]
    masks = [name for name in (*UNARY, *BINARY) if name.startswith("logical")]
    for name in (*UNARY, *BINARY)[:: 1 if device == "cpu" else 8]:
        operands = ("n", "n & 3") if name in ints else ("mask", "~mask") if name in masks else ("holes", "y")
        if name != "imag":
            with np.errstate(all="ignore"):
                assert_conforms(f"xp.{name}({', '.join(operands[: 1 + (name in BINARY)])})")


def test_data_that_an_array_cannot_hold_is_a_type_error():
    with pytest.raises(TypeError) as raised:
        fx.asarray(["yes", "no"])
    assert isinstance(raised.value, fx.UnsupportedError)


def test_the_namespace_and_its_versions():
    a = fx.asarray([1.0])
    assert a.__array_namespace__() is a.sum().__array_namespace__(api_version="2024.12") is fx
    with pytest.raises(ValueError, match=r"2031\.12"):
        a.__array_namespace__(api_version="2031.12")


def test_inspection(device):
    ours, theirs = fx.__array_namespace_info__(), strict.__array_namespace_info__()
    here = fx.asarray(0).device
    assert ours.capabilities() == theirs.capabilities()
    assert ours.default_device() == here and here in ours.devices() and type(ours.devices()) is tuple
    assert ours.default_dtypes(device=here).keys() == theirs.default_dtypes().keys()
    assert ours.default_dtypes()["real floating"] == fx.float64 and ours.default_dtypes()["indexing"] == fx.int64
    for kind in (None, "bool", "integral", "real floating", ("unsigned integer", "complex floating"), "numeric"):
        assert ours.dtypes(device="cpu", kind=kind) == {name: getattr(fx, name) for name in theirs.dtypes(kind=kind)}
    with pytest.raises(ValueError):
        ours.dtypes(kind="text")
    with pytest.raises(fx.DeviceError):
        ours.dtypes(device="abacus")


def test_device_says_where_a_result_is(device):
    there = fx.asarray(0).device
    for source, target in (("cpu", there), (there, "cpu")):
        x = fx.asarray(np.float32([1, 2]), device=source)
        with fx.use_device(source):
            made = [
                *(each(2, dtype=fx.float32, device=target) for each in (fx.zeros, fx.empty, fx.eye, fx.fft.fftfreq)),
                *(each(x, device=target) for each in (fx.zeros_like, fx.ones_like, fx.empty_like, fx.asarray)),
                fx.full(2, x[1], device=target),
                fx.astype(x, fx.int8, device=target),
            ]
        assert {each.device for each in made} == {target}
        assert made[-2].tolist() == [2, 2] and made[-1].tolist() == [1, 2]


def test_results_of_unknown_length_stay_on_an_opencl_device(device, monkeypatch):
    values, counts = np.int32([[3, 1, 3], [7, 1, 3]]), np.uint8([2, 0, 3])
    x, repeats = fx.asarray(values), fx.asarray(counts)
    with pytest.raises(ValueError):
        fx.repeat(x, fx.asarray([1, -1]), axis=0)
    if device != "cpu":
        monkeypatch.delattr(calls, "fall_back")
    actual = fx.repeat(x, repeats, axis=1), *fx.unique_all(x)
    for got, wanted in zip(actual, (np.repeat(values, counts, 1), *np.unique_all(values)), strict=True):
        assert_array_equal(np.asarray(got), wanted, strict=True)


def test_a_new_array_that_names_no_device_goes_where_it_is_needed(device):
    x = fx.asarray(np.float32([1, 2]))
    with fx.use_device("auto"):
        total = x + fx.ones(2, fx.float32) + fx.arange(2, dtype=fx.float32)
    assert total.device == x.device and total.tolist() == [2, 4]


def test_results_are_arrays_where_numpy_does_the_work_to_report_errors(device):
    with np.errstate(all="raise"):
        x = fx.ones(3, dtype=fx.float32)
        results = [x, fx.sum(x) * 2, x.max(), fx.clip(x, 2), fx.sort(x, descending=True)]
    assert [(type(each), each.device) for each in results] == [(fx.Array, fx.asarray(0).device)] * 5


def test_numpy_arguments_still_give_numpy_results():
    x = np.array([[2.0, 1], [1, 3]])
    results = [fx.sort(x, descending=True), fx.cumsum(x), fx.linalg.inv(x), fx.zeros_like(x, device="cpu")]
    assert [type(each) for each in (*results, fx.zeros(2, "U1"))] == [np.ndarray] * 5
    assert type(fx.linalg.det(x)) is np.float64 and fx.unique_counts(x).counts.tolist() == [2, 1, 1]
    assert_array_equal(results[0], [[2, 1], [3, 1]])


@pytest.mark.parametrize("operator", [fx.linalg.solve, fx.fft.fftfreq, fx.zeros, fx.sort])
def test_functions_are_pickled_by_name(operator):
    assert pickle.loads(pickle.dumps(operator)) is operator


def standardised(x, floor):
    xp = x.__array_namespace__()
    x = xp.asarray(x, dtype=xp.result_type(x, xp.float32))
    weights = xp.ones(x.shape[1], dtype=x.dtype, device=x.device) + xp.asarray(floor, dtype=x.dtype)
    spread = xp.linalg.vector_norm(x, axis=0) + xp.finfo(x.dtype).eps
    return xp.astype((x - xp.mean(x, axis=0)) / spread * weights * xp.pi, xp.float32), xp.zeros(2, dtype=xp.int8)


@pytest.mark.parametrize("convert", [fx.asarray, np.asarray])
def test_code_for_any_namespace_is_one_region(convert, device, recordings):
    x, jitted = inputs()["x"], fx.jit(standardised, strict=True)
    for floor in np.linspace(1, 2, 8).tolist():
        actual = jitted(convert(x), floor)
        assert [type(each) for each in actual] == [type(convert(x))] * 2
        assert_allclose(actual[0], standardised(x, floor)[0], 1e-5, 1e-6)
    assert convert is np.asarray or len(recordings) <= 2
    assert jitted.explain(convert(x), 1.0).not_replayed is None


def test_a_new_array_is_an_array_under_jit_too(device):
    def padded(x):
        out = fx.zeros(len(x) + 1, x.dtype)
        out[1:] = x
        return out, fx.eye(2, dtype=x.dtype), fx.asarray(x)

    x, jitted = np.float32([1, 2]), fx.jit(padded, strict=True)
    for _ in range(2):
        out, identity, copy = jitted(x)
        assert type(out) is type(identity) is type(copy) is fx.Array
        assert (out.tolist(), identity.tolist(), copy.tolist()) == ([0, 1, 2], [[1, 0], [0, 1]], [1, 2])
        identity += 1
        copy += 1
    assert x.tolist() == [1, 2]


FORMULAS = """
    np.linalg.outer(v, ids), np.linalg.cross(cube, cube[0, 0]), np.linalg.trace(image, offset=1), np.linalg.trace(x)
    np.linalg.matrix_norm(n), np.linalg.matrix_norm(cube, ord=1, keepdims=True), np.linalg.matrix_norm(holes, ord=-np.inf)
    np.linalg.matrix_norm(nothing, ord=np.inf), np.linalg.matrix_norm(half, ord=-1)
    np.linalg.matrix_power(n[:, :5], 6), np.linalg.matrix_power(cube[:, :3], 3), np.linalg.matrix_power(mask[:, :5], 1)
    np.fft.fftshift(image), np.fft.ifftshift(f, 0), np.fft.fftshift(x, (1, -1)), np.fft.fftshift(nothing)
"""


def test_formulas_of_the_extensions_have_kernels(device):
    assert_all(assert_agrees, FORMULAS, device, roundings=16)
