"""Loading and running whole models: sizes, control flow, files, errors and the command line."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion as fx
from fusion.__main__ import main
from fusion._jit.tracer import Tracer
from tests.onnx_models import assert_as_onnx_runtime, model_of, onnx, proto_of

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((3, 40), np.float32), RNG.standard_normal((40, 8), np.float32)
INTEGERS = {name: np.array([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "last": -1}.items()}


def layer():
    return proto_of("sums = MatMul (x, w)\n y = Relu (sums)\n z = Neg (x)", {"x": X}, {"w": W}, "y z")


def test_the_interface_is_onnx_runtimes(device):
    session = assert_as_onnx_runtime(layer().SerializeToString(), [{"x": X}], device)
    (given,) = session.get_inputs()
    assert (given.name, given.type, given.shape) == ("x", "tensor(float)", ["x0", "x1"])
    assert [each.name for each in session.get_outputs()] == ["y", "z"]
    for feed in (X.tolist(), np.asfortranarray(X), fx.asarray(X, device=device)):
        assert np.array_equal(session.run(["z"], {"x": feed})[0], -X)
    assert [kernel.kind for kernel in session.explain({"x": X}, ["y"]).kernels] == ["matmul"]


def test_outputs_share_no_memory_with_feeds_or_weights():
    session = fx.onnx.InferenceSession(model_of("y = Identity (x)\n z = Identity (w)", {"x": X}, {"w": W}, "y z"))
    feed = X.copy()
    for _ in range(2):
        y, z = session.run(None, {"x": feed})
        assert np.array_equal(y, X) and np.array_equal(z, W)
        y[:] = z[:] = 0


def test_new_lengths_are_not_recorded_again(monkeypatch):
    text = """
        shape = Shape (x)
        length = Slice (shape, one, two)
        half = Div (length, two)
        wanted = Concat <axis = 0> (last, half, two)
        pairs = Reshape (x, wanted)
        count = Squeeze (half)
        first = Squeeze (zero)
        step = Squeeze (one)
        places = Range (first, count, step)
        rows = Gather (table, places)
        front = Slice (table, zero, half)
        root = Cast <to = 1> (count)
        y = Sum (pairs, rows, front, root)
    """
    recordings, attempt = [], Tracer.attempt
    monkeypatch.setattr(Tracer, "attempt", lambda *args: recordings.append(1) or attempt(*args))
    feeds = [{"x": RNG.standard_normal((2 + n % 3, 2 * n), np.float32)} for n in range(3, 40)]
    assert_as_onnx_runtime(model_of(text, feeds[0], INTEGERS | {"table": W[:, :2].copy()}), feeds)
    assert len(recordings) <= 3


def test_a_shape_that_depends_on_data(device):
    text = """
        longest = ReduceMax (lengths)
        cut = Slice (x, zero, longest, one)
        is_large = Greater (cut, limit)
        places = NonZero (is_large)
        pairs = Transpose (places)
        y = GatherND (cut, pairs)
    """
    feeds = [{"x": X, "lengths": np.array([3, n, 2])} for n in (9, 20, 31, 9)]
    session = assert_as_onnx_runtime(model_of(text, feeds[0], INTEGERS | {"limit": np.float32(0.5)}), feeds, device)
    assert "3 regions" in str(session.explain(feeds[0]))


def test_repeated_nodes_are_computed_once_and_pauses_are_shared():
    text = """
        above = Greater (x, limit)
        a = NonZero (above)
        y = Neg (a)
        again = Greater (x, same)
        z = NonZero (again)
        below = Less (x, limit)
        c = NonZero (below)
        w = Concat <axis = 1> (z, c)
        first = Softmax <axis = 0> (x)
        second = Softmax <axis = 1> (x)
        v = Sub (first, second)
    """
    feeds = [{"x": RNG.standard_normal((n, 3), np.float32)} for n in (4, 7)]
    model = model_of(text, feeds[0], {"limit": np.float32(0), "same": np.float32(0)}, "y z w v")
    explanation = assert_as_onnx_runtime(model, feeds).explain(feeds[0])
    assert "2 regions" in str(explanation)
    assert sum(kernel.operations.count("less") for kernel in explanation.kernels) == 2


def test_random_draws_are_not_taken_for_repeats():
    feeds = {"x": np.zeros(50, np.float32)}
    model = model_of("y = RandomNormalLike (x) z = RandomNormalLike (x)", feeds, outputs="y z")
    assert not np.array_equal(*fx.onnx.InferenceSession(model).run(None, feeds))


def test_loops_and_branches_see_the_values_around_them(device):
    text = """
        scaled = Mul (x, half)
        y, z = Loop (most, yes, x) <body = round (int64 n, bool on, u) => (bool more, v, float top) {
            top = ReduceMax <keepdims = 0> (u)
            more = Less (top, limit)
            odd = Mod (n, pair)
            is_odd = Cast <to = 9> (odd)
            v = If (is_odd) <
                then_branch = one_way () => (float[a, b] p) { p = Add (u, scaled) },
                else_branch = other_way () => (float[a, b] q) { q = Div (u, half) }
            >
        }>
    """
    weights = {"half": np.float32(0.5), "limit": np.float32(30), "yes": np.array(True), "pair": np.int64(2)}
    feeds = [{"x": X, "most": np.array(most)} for most in (3, 50, 1)]
    assert_as_onnx_runtime(model_of(text, feeds[0], weights, "y z"), feeds, device)


def test_channels_second_images_are_not_transposed_around_each_layer(device):
    text = """
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = BatchNormalization (a, gain, gain, gain, gain)
        c = Conv <group = 8, pads = [1, 1, 1, 1]> (b, each)
        d = Add (c, a)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        f = Resize (e, "", scales)
        g = Conv (f, w)
        y = GlobalAveragePool (g)
    """
    shapes = {"w": (8, 8, 3, 3), "each": (8, 1, 3, 3), "gain": (8,)}
    weights = {name: RNG.random(shape, np.float32) / 8 for name, shape in shapes.items()}
    feeds = {"x": RNG.random((1, 8, 12, 12), np.float32)}
    session = assert_as_onnx_runtime(
        model_of(text, feeds, weights | {"scales": np.float32([1, 1, 2, 2])}), [feeds], device
    )
    assert sum(not kernel.operations for kernel in session.explain(feeds).kernels) == 1


def test_threads_share_a_session():
    session = fx.onnx.InferenceSession(layer().SerializeToString())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: session.run(["y"], {"x": np.tile(X, (n, 1))})[0], range(1, 30)))
    for y in results:
        np.testing.assert_allclose(y[-3:], np.maximum(X @ W, 0), atol=1e-5)


def test_a_dead_session_frees_its_weights():
    session = fx.onnx.InferenceSession(layer().SerializeToString())
    session.run(None, {"x": X})
    weights = weakref.ref(session._stages(session._all).constants.values["w"])
    del session
    gc.collect()
    assert weights() is None


def test_nodes_may_be_out_of_order():
    model = layer()
    model.graph.node.reverse()
    assert_as_onnx_runtime(model.SerializeToString(), [{"x": X}])


def test_everything_that_is_missing_is_named():
    text = """
        a = TfIdfVectorizer (x)
        b = Cast <to = 8> (a)
        c = Pad <mode = "strange"> (b, zero)
        y = If (c) <then_branch = p () => (q) { q = com.microsoft.Unheard (x) },
                    else_branch = r () => (s) { s = Abs <odd = 1> (x) }>
    """
    with pytest.raises(fx.UnsupportedError) as raised:
        fx.onnx.InferenceSession(model_of(text, {"x": X}, INTEGERS))
    for name in ("TfIdfVectorizer", "string", "mode='strange'", "com.microsoft.Unheard", "Abs with the attribute odd"):
        assert name in str(raised.value)
    with pytest.raises(fx.UnsupportedError, match="Add of opset 6"):
        fx.onnx.InferenceSession(model_of("y = Add (x, x)", {"x": X}, opset=6))


def test_damaged_models(tmp_path):
    whole, short = layer().SerializeToString(), layer()
    short.graph.initializer[0].raw_data = b"1234"
    cases = [
        (whole[: len(whole) // 2], "damaged"),
        (b"", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (short.SerializeToString(), "tensor 'w' is damaged"),
        (model_of("y = Add (x, lost)", {"x": X}), "'lost', which nothing computes"),
        (model_of("y = Add (x)", {"x": X}), "Add node 'y' has no b"),
        (model_of("z = Neg (x)", {"x": X}), "output 'y'"),
    ]
    for data, cause in cases:
        (tmp_path / "m.onnx").write_bytes(data)
        with pytest.raises(ValueError, match=f"m.onnx.*{cause}"):
            fx.onnx.InferenceSession(tmp_path / "m.onnx")
    with pytest.raises(FileNotFoundError):
        fx.onnx.InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(TypeError, match="SerializeToString"):
        fx.onnx.InferenceSession(layer())


@pytest.mark.parametrize(
    ("names", "feeds", "error", "cause"),
    [
        (None, {}, ValueError, "'x' is missing"),
        (None, {"x": X, "w": W}, ValueError, "no input 'w'"),
        (None, {"x": X.astype(float)}, TypeError, "dtype float32, not float64"),
        (None, {"x": X[0]}, ValueError, r"shape \['x0', 'x1'\], not \[40\]"),
        (None, {"x": X[:, :7]}, ValueError, "(?s)mismatch.*in the MatMul node 'sums'"),
        (["sums"], {"x": X}, ValueError, "no output 'sums'"),
        ("y", {"x": X}, TypeError, "list of output names"),
    ],
)
def test_wrong_feeds(names, feeds, error, cause):
    with pytest.raises(error, match=cause):
        fx.onnx.InferenceSession(layer().SerializeToString()).run(names, feeds)


def test_an_index_out_of_bounds(device):
    text = "rows = Gather (w, ids) y = Neg (rows)"
    session = fx.onnx.InferenceSession(model_of(text, {"ids": np.array([1])}, {"w": W}), device)
    with pytest.raises(IndexError, match=r"(?s)40.*the Gather node 'rows'"):
        session.run(None, {"ids": np.array([1, 40])})
    assert np.array_equal(session.run(None, {"ids": np.array([1, -1])})[0], -W[[1, -1]])


def test_weights_in_another_file(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(layer(), folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert_as_onnx_runtime(str(folder / "m.onnx"), [{"x": X}])
    with pytest.raises(ValueError, match="loaded by its path"):
        fx.onnx.InferenceSession((folder / "m.onnx").read_bytes())
    (tmp_path / "w.bin").write_bytes((folder / "w.bin").read_bytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "short.bin").write_bytes(b"1234")
    outside = dict.fromkeys(["../w.bin", str(tmp_path / "w.bin"), "link.bin"], "outside the model's folder")
    for location, cause in (outside | {"none.bin": "not beside it", "short.bin": "too short"}).items():
        model = onnx.load(folder / "m.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (folder / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=cause):
            fx.onnx.InferenceSession(folder / "other.onnx")
    links = tmp_path / "links"
    links.mkdir()
    for name in ("m.onnx", "w.bin"):
        (links / name).symlink_to(folder / name)
    assert fx.onnx.InferenceSession(links / "m.onnx").run(["y"], {"x": X})[0].shape == (3, 8)


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "m.onnx")
    np.save("x.npy", X)
    for arguments, rows in (["x.npy"], 3), (["x=x.npy"], 3), (["--size", "x1=40"], 1):
        assert main(["run", "m.onnx", *arguments]) == 0
        shown = capsys.readouterr().out
        assert f"y: float32 ({rows}, 8)" in shown and " ms on cpu" in shown and "2 kernels" in shown
    for arguments, cause in (
        (["m.onnx"], "numpy.save"),
        (["x.npy"] * 2, "2 files"),
        (["--size", "n=1"], "x0, x1"),
        ([], "MatMul"),
    ):
        assert main(["run", "m.onnx", *arguments]) == 1
        assert cause in capsys.readouterr().err
