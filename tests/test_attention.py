"""`fx.attention`, and its formula in NumPy. With FUSION_DEVICE these run on OpenCL, which has tests of its own."""

import numpy as np
import pytest
import scipy.special

import fusion as fx
from fusion._plan import plan
from fusion.cpu_kernels.attention import plan as on_cpu
from fusion.gpu_kernels.attention import choice
from tests.attention_reference import TOLERANCES, assert_close, heads, kinds, normal, reference, softmax


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for module in (choice, on_cpu):
        monkeypatch.setattr(module, "is_quicker", lambda *args: True)
    yield
    plan._plan_of_fixed_sizes.cache_clear()


def check(q, k, v, mask=None, is_fused=True, **options):
    got = fx.attention(q, k, v, mask, **options)
    assert got.dtype == q.dtype
    assert_close(got, reference(q, k, v, mask, **options), q.dtype)
    found = kinds(lambda *args: fx.attention(*args, **options), q, k, v, mask)
    assert (found == ["attention"]) == is_fused, found


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("causal", [False, True])
def test_dtypes(dtype, causal):
    check(*heads(131, 300, batch=(2,), dtype=dtype), causal=causal)


@pytest.mark.parametrize(
    "sizes", [(17, 17, 1, 8), (200, 64, 64, 64), (64, 513, 7, 33), (33, 20, 130, 130), (100, 256, 40, 80)]
)
def test_sizes(sizes):
    check(*heads(*sizes, batch=()), causal=True)


@pytest.mark.parametrize("shape", [(37, 45), (2, 1, 1, 45), (3, 37, 1), (2, 3, 37, 45)])
def test_masks(shape):
    (bias,) = normal(shape)
    check(*heads(), bias > -0.5)
    check(*heads(), bias, causal=True, scale=0.7)


@pytest.mark.parametrize("shared", [(2, 2), (2, 1), (1, 3), (1, 1), ()])
def test_shared_heads(shared):
    q, k, v, bias = normal((2, 6, 37, 16), (*shared, 45, 16), (*shared, 45, 16), (6, 1, 45))
    check(q, k, v, bias, causal=True)
    last = q[:, :, -1:], k, v, bias
    assert_close(fx.attention(*last, causal=True), reference(*last), "float32")


def test_layouts():
    packed, wide, mask = normal((40, 3, 4, 16), (4, 32, 80), (40, 40))
    q, k, v = packed.transpose(1, 2, 0, 3)
    check(q, k, v)
    check(wide[:, ::2, ::2].swapaxes(1, 2), k[::-1, ::-1], wide[:, 1:17, 3:43].swapaxes(1, 2), mask.T)


@pytest.mark.parametrize(("rows", "keys", "width"), [(1, 45, 16), (1, 1, 16), (9, 1, 16), (9, 9, 1), (2, 45, 16)])
def test_thin_shapes_keep_their_kernels(rows, keys, width):
    check(*heads(rows, keys, width=width), causal=True, is_fused=False)


@pytest.mark.parametrize("sizes", [(0, 5, 4, 4), (5, 0, 4, 4), (5, 5, 0, 4), (5, 5, 4, 0)])
def test_empty_axes(sizes):
    q, k, v = heads(*sizes)
    wanted = reference(q, k, v, scale=1) if sizes[1] else np.zeros((2, 3, 5, 4))
    assert_close(fx.attention(q, k, v), wanted, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("masking", ["causal", "boolean", "infinite", "finite"])
def test_special_values(dtype, masking):
    q, k, v = heads(140, 600, batch=(7,), dtype=dtype)
    q[0, 3, 0], q[0, 5, 1] = np.nan, np.inf
    k[1, 590, 2], k[2, 10, 3] = np.nan, -np.inf
    v[3, 599, 4], v[4, 0, 5], v[5, 300, 6] = np.inf, -np.inf, np.nan
    keep = np.tri(140, 600, 20, bool)
    keep[7], keep[9, :550], keep[9, 550:] = False, False, True
    masks = {"boolean": keep, "infinite": np.where(keep, 0, -np.inf), "finite": np.where(keep, 0, -1e30)}
    check(q, k, v, masks.get(masking), causal=masking == "causal")


def test_scores_that_rise_and_fall():
    q, k, v = heads(20, 900, batch=())
    check(q, k, v, np.float32([1, -1] * 10)[:, None] * np.arange(900, dtype=np.float32) // 300 * 8)


def unshifted(x):
    return np.exp(x) / np.sum(np.exp(x), axis=-1, keepdims=True)


def divided_last(q, k, v, keep):
    scores = q @ k.swapaxes(-1, -2) / 4
    powers = np.exp(scores - scores.max(-1)[..., None])
    return powers @ v / powers.sum(-1)[..., None]


def in_place(q, k, v, keep):
    scores = q @ k.swapaxes(-1, -2)
    scores *= 0.25
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return scores @ v


def by_einsum(q, k, v, keep):
    return np.einsum("bhqk,bhkd->bqhd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k) / 4), v)


def with_triangle(q, k, v, keep):
    return softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + (1 - np.tri(37, 45, dtype=q.dtype)) * -1e10) @ v


SPELLINGS = {
    "plain": lambda q, k, v, keep: softmax(q @ k.swapaxes(-1, -2) * 0.25) @ v,
    "where": lambda q, k, v, keep: softmax(np.where(keep, q @ k.swapaxes(-1, -2) / 4, -np.inf)) @ v,
    "unshifted": lambda q, k, v, keep: unshifted(q @ k.swapaxes(-1, -2) / 4) @ v,
    "ours": lambda q, k, v, keep: fx.softmax(np.tanh(q @ k.swapaxes(-1, -2)) * 3) @ v,
    "scipy": lambda q, k, v, keep: scipy.special.softmax(q @ k.swapaxes(-1, -2) / 4, axis=-1) @ v,
    "one key head": lambda q, k, v, keep: softmax(np.where(keep, q @ k[0, 0].T / 4, -1e4)) @ v[0, 0],
    "merged heads": lambda q, k, v, keep: (softmax(q @ k.swapaxes(-1, -2) / 4) @ v).swapaxes(1, 2).reshape(2, 37, 48),
    "residual": lambda q, k, v, keep: np.maximum(softmax(q @ k.swapaxes(-1, -2) / 4) @ v + q, 0),
    "divided last": divided_last,
    "in place": in_place,
    "einsum": by_einsum,
    "float64 scores": with_triangle,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    args = *heads(), normal((37, 45))[0] > -0.5
    args[3][5] = False
    with np.errstate(invalid="ignore"):
        wanted = SPELLINGS[name](*args)
    got = fx.jit(SPELLINGS[name])(*args)
    assert got.dtype == wanted.dtype
    assert_close(got, wanted, "float32")
    found = kinds(SPELLINGS[name], *args)
    assert "attention" in found and not {"matmul", "reduce"} & set(found), found


@pytest.mark.parametrize("name", ["plain", "ours", "divided last"])
def test_spellings_in_float16(name):
    args = *heads(dtype="float16"), None
    assert_close(fx.jit(SPELLINGS[name])(*args), SPELLINGS[name](*args), "float16")
    assert kinds(SPELLINGS[name], *args) == ["attention"]


def test_large_exponentials_of_float16_get_no_table():
    spec = fx.Spec((2, 1024, 64), "float16")
    assert kinds(SPELLINGS["plain"], spec, spec, spec, None) == ["attention"]


def test_a_softmax_that_is_not_shifted_overflows():
    def attend(q, k, v, bias):
        return unshifted(q @ k.T / 100 + bias) @ v

    args = *heads(batch=()), np.resize(np.float32([0, 100, -120, 87, 60, -60]), (37, 1))
    with np.errstate(all="ignore"):
        wanted = attend(*args)
    assert np.isnan(wanted[1:3]).all() and not wanted[3].any()
    assert_close(fx.jit(attend)(*args), wanted, "float32")
    assert kinds(attend, *args) == ["attention"]


def with_weights(q, k, v):
    weights = softmax(q @ k.T / 4)
    return weights @ v, weights


def with_scores(q, k, v):
    scores = q @ k.T / 4
    return softmax(scores) @ v, scores.min(0)


def with_sums(q, k, v):
    powers = np.exp(q @ k.T / 8)
    sums = powers @ v
    return sums / powers.sum(-1, keepdims=True), sums / 64


def down_columns(q, k, v):
    powers = np.exp(q @ k.T / 4)
    return powers / powers.sum(0) @ v, powers / powers.sum(1) @ v


def over_its_keys(q, k, v):
    k[...] = softmax(q @ k.T / 4) @ v
    return (k,)


def with_a_write_between(q, k, v):
    weights = softmax(q @ k.T / 4)
    k[...] = v * 2
    return (weights @ k,)


def transposed(q, k, v):
    return (softmax(q @ k.T / 4).T @ v, softmax((q @ k.T / 4).T.copy()) @ v)


def narrowed(q, k, v):
    scores = q.astype(np.float64) @ k.T / 4
    return softmax(scores.astype(np.float32)) @ v, softmax(q @ k.T / np.float64(4) - 1e9).astype(np.float32) @ v


def twice(q, k, v):
    return (softmax(softmax(q @ k.T / 4) @ v @ k.T / 4) @ v, softmax(softmax(q @ k.T / 4) @ v) @ k.T)


@pytest.mark.parametrize(
    "function",
    [
        with_weights,
        with_scores,
        with_sums,
        down_columns,
        over_its_keys,
        with_a_write_between,
        transposed,
        narrowed,
        twice,
    ],
)
def test_near_misses(function):
    sizes = 200, 200, 16, 16
    for got, wanted in zip(fx.jit(function)(*heads(*sizes, ())), function(*heads(*sizes, ())), strict=True):
        assert_close(got, wanted, "float32")


def test_a_long_run_of_choices_is_planned_promptly():
    def swapped(q, k, v):
        a, b = q @ k.T, np.exp(q[:, :1])
        for _ in range(40):
            a, b = np.where(a < b, a, b), np.where(a < b, b, a)
        return a / b

    assert "attention" not in kinds(swapped, *heads(batch=()))


def test_lengths_vary_without_a_new_recording(recordings):
    attend = fx.jit(lambda q, k, v, mask: fx.attention(q, k, v, mask, causal=True))
    for n, (rows, keys) in enumerate([(20, 30), (21, 33), (24, 40), (50, 301), (3, 77), (130, 140), (64, 64)]):
        q, k, v, mask = normal((4, rows, 16), (2, keys, 16), (2, keys, 16), (keys,))
        count = len(recordings)
        assert_close(attend(q, k, v, mask), reference(q, k, v, mask, causal=True), "float32")
        assert n < 3 or len(recordings) == count


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    rows, keys, depth = rng.integers(16, 260, 3).tolist()
    q, k, v = heads(rows, keys, depth, int(rng.choice([8, 13, 16, 120, 128])), batch=(int(rng.integers(2, 5)),))
    check(q, k, v, rng.random((rows, keys)) < rng.random(), causal=bool(seed % 2))


def test_the_bits_do_not_depend_on_the_cores(monkeypatch):
    args, results = heads(500, 500, batch=(2,)), []
    for cores in (1, 64):
        monkeypatch.setattr(on_cpu.os, "cpu_count", lambda cores=cores: cores)
        plan._plan_of_fixed_sizes.cache_clear()
        results.append(fx.jit(lambda *args: fx.attention(*args, causal=True))(*args))
    np.testing.assert_array_equal(*results)


def test_lazy_arrays():
    q, k, v = heads()
    got, before = softmax(fx.asarray(q) @ fx.asarray(k).swapaxes(-1, -2) / 4) @ fx.asarray(v), fx.stats().launches
    assert_close(np.asarray(got), reference(q, k, v), "float32")
    assert fx.stats().launches == before + 1
    assert_close(np.asarray(fx.attention(fx.asarray(q), k, v)), reference(q, k, v), "float32")


def test_mixed_dtypes():
    q, k, v = heads()
    got = fx.attention(q.astype(np.float16), k, v.round().astype(np.int8), scale=np.float64(0.25))
    assert got.dtype == np.float32
    assert_close(got, reference(q.astype(np.float16), k, v.round()), "float32")


def test_the_scores_take_no_memory(device):
    spec = fx.Spec((8, 1 << 16, 64), "float32")
    (kernel,) = fx.jit(lambda x: fx.attention(x, x, x, causal=True)).explain(spec).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (3 << 27, 1 << 27)
    assert "attention" in kernel.operations and kernel.source


def onnx_session(element, weights):
    model = pytest.importorskip("onnx.parser").parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        attend ({element}[b, h, m, d] q, {element}[b, h, n, d] k, {element}[b, h, n, d] v, {element}[b, 1, m, n] mask)
            => ({element}[b, h, m, d] y) <float[1] zero = {{0}}, float one = {{1}}> {{
            turned = Transpose <perm = [0, 1, 3, 2]> (k)
            sums = MatMul (q, turned)
            scores = Add (sums, mask)
            soft = Softmax <axis = -1> (scores)
            is_nan = IsNaN (soft)
            weights = {weights}
            y = MatMul (weights, v)
        }}""")
    return fx.onnx.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(("element", "dtype"), [("float", "float32"), ("float16", "float16")])
def test_onnx(element, dtype):
    q, k, v, mask = *heads(dtype=dtype), *normal((2, 1, 37, 45), dtype=dtype)
    session, feeds = onnx_session(element, "Identity (soft)"), {"q": q / 4, "k": k, "v": v, "mask": mask}
    assert_close(session.run(None, feeds)[0], reference(q, k, v, mask), dtype)
    assert [kernel.kind for kernel in session.explain(feeds).kernels] == ["attention"]


def test_onnx_with_zeros_in_place_of_nan(device):
    assert len(with_weights_in_place_of_nan("zero")) == 1


def test_onnx_with_another_number_in_place_of_nan():
    assert len(with_weights_in_place_of_nan("one")) == 3


def with_weights_in_place_of_nan(fill):
    q, k, v, mask = *heads(20, 150), *normal((2, 1, 20, 150))
    q, v = q / 4, v.round()
    mask[0, 0, 1], mask[0, 0, 2, 3], mask[0, 0, 3, 70], mask[0, 0, 4, 149] = -np.inf, np.nan, np.inf, np.inf
    v[0, 1, 100, 2] = np.inf
    with np.errstate(invalid="ignore"):
        wanted = np.nan_to_num(softmax(q @ k.swapaxes(-1, -2) + mask), nan=float(fill == "one")) @ v
    session, feeds = onnx_session("float", f"Where (is_nan, {fill}, soft)"), {"q": q, "k": k, "v": v, "mask": mask}
    assert_close(session.run(None, feeds)[0], wanted, "float32")
    return session.explain(feeds).kernels


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (5, 4), (5, 4)], "an axis of positions"),
        ([(5, 4), (5, 3), (5, 4)], "equally long"),
        ([(5, 4), (6, 4), (5, 4)], "as many values as keys"),
        ([(3, 5, 4), (2, 5, 4), (2, 5, 4)], "leading axes"),
        ([(5, 4), (6, 4), (6, 4), (6, 5)], r"mask of shape \(6, 5\)"),
        ([(5, 4), (6, 4), (6, 4), (2, 5, 6)], r"mask of shape \(2, 5, 6\)"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        fx.attention(*normal(*shapes))


def test_bad_masks_and_scales():
    with pytest.raises(TypeError, match="not of int64"):
        fx.attention(*heads(), np.ones(45, np.int64))
    with pytest.raises(ValueError, match="single number"):
        fx.attention(*heads(), scale=np.ones(3))
