"""Work on rolled, padded and concatenated arrays reads their pieces, and gives NumPy's answers."""

import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion._plan.picking import by_position
from fusion.core.edges import with_edges
from fusion.core.verify import verify_kernel
from tests.launches import best_backend
from tests.random_programs import random_program
from tests.test_random_programs import check_jitted, check_lazy

GRID = np.random.default_rng(0).integers(0, 2, (701, 800)).astype(np.float32)


def periodic(u):
    return u + 0.25 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)


def life(cells):
    count = sum(np.roll(np.roll(cells, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return ((count == 3) | ((cells == 1) & (count == 2))).astype(cells.dtype)


def padded(u, mode="constant"):
    p = np.pad(u, 1, mode)
    return p[2:, 1:-1] + p[:-2, 1:-1] - p[1:-1, 2:] * p[1:-1, :-2]


def half_turned(x):
    return x * 3 + np.concatenate([-x[:, 400:], x[:, :400]], 1)


@pytest.mark.parametrize(
    ("function", "x"),
    [(periodic, GRID), (life, GRID.astype(np.uint8)), (padded, GRID), (half_turned, GRID)]
    + [(lambda u, mode=mode: padded(u, mode), GRID) for mode in ("edge", "wrap", "reflect")],
)
def test_only_the_result_is_stored(function, x):
    jitted = fx.jit(function, device="cpu", strict=True)
    assert_array_equal(jitted(x), function(x), strict=True)
    assert sum(kernel.bytes_written for kernel in jitted.explain(x).kernels) == x.nbytes
    tracemalloc.start()
    jitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


@pytest.mark.parametrize(
    ("function", "kernels"), [(periodic, 1), (padded, 2), (lambda u: np.pad(u, (1, 2), constant_values=7), 1)]
)
def test_a_device_needs_no_launch_for_each_piece(function, kernels):
    jitted, sources = fx.jit(function, device=best_backend().info.name, strict=True), set()
    for x in (GRID[:31, :45].copy(), GRID[:77, :53].copy()):
        assert_array_equal(jitted(x), function(x), strict=True)
        assert len(jitted.explain(x).kernels) == kernels
        sources.add(tuple(kernel.source for kernel in jitted.explain(x).kernels))
    assert len(sources) == 1


@pytest.mark.parametrize(("function", "is_picked"), [(periodic, True), (padded, False), (life, False)])
def test_a_device_stores_no_large_join(monkeypatch, function, is_picked):
    monkeypatch.setattr("fusion._plan.costs.BOXES_ON_DEVICE", 1000)
    jitted, x = fx.jit(function, device=best_backend().info.name, strict=True), GRID[:31, :45].copy()
    assert_array_equal(jitted(x), function(x), strict=True)
    kernels = jitted.explain(x).kernels
    assert sum(kernel.bytes_written for kernel in kernels) == x.nbytes and (len(kernels) == 1) == is_picked


@pytest.mark.parametrize(
    ("mode", "dtype"), [("constant", "f4"), ("constant", "f2"), ("constant", "u1"), ("edge", "f8"), ("reflect", "i4")]
)
def test_edges_and_corners_share_a_kernel(monkeypatch, device, mode, dtype):
    def blurred(u):
        p = np.pad(u * u, 1, mode, **({"constant_values": ((2, 3), (4, 5))} if mode == "constant" else {}))
        return sum((i + 3 * j + 2) * p[i : i + 301, j : j + 300] for i in range(3) for j in range(3))

    def watched(launches):
        shared = with_edges(launches)
        edges.extend(launch.kernel for launch in shared if launch.is_edge)
        return shared

    edges, x = [], np.random.default_rng(0).integers(0, 5, (301, 300)).astype(dtype)
    monkeypatch.setattr("fusion._plan.costs.BOXES_ON_HOST", 1000)
    monkeypatch.setattr("fusion._plan.costs.BOXES_ON_DEVICE", 1000)
    monkeypatch.setattr(f"fusion.{'cpu' if device == 'cpu' else 'gpu'}_kernels.backend.with_edges", watched)
    assert_array_equal(fx.jit(blurred, device=device, strict=True)(x), blurred(x), strict=True)
    assert len(edges) >= 8 and len(set(edges)) == 1
    verify_kernel(edges[0])


def ends_of_a_computed_array(u):
    y = np.sqrt(u.ravel() + 2)
    return np.concatenate([y[:3], y[-5:]])


def ends_before_a_write(u):
    ends = np.concatenate([u[0, :2], u[-1, -3:]])
    u[0, :5] += 1
    u[0, 5:9] = 7
    return ends * u[0, :5]


@pytest.mark.parametrize("function", [ends_of_a_computed_array, ends_before_a_write])
def test_a_small_join_does_not_store_a_large_source(function):
    jitted = fx.jit(function, device=best_backend().info.name, strict=True)
    assert_array_equal(jitted(GRID.copy()), function(GRID.copy()), strict=True)
    assert sum(kernel.bytes_written for kernel in jitted.explain(GRID.copy()).kernels) < 100


def test_joins_of_one_shape_still_share_their_launches():
    jitted = fx.jit(lambda u: [np.roll(u * k, 1, 0) for k in range(2, 12)], device=best_backend().info.name)
    assert len(jitted.explain(GRID).kernels) == 2


def test_steps_in_place_share_their_kernels():
    def advance(u, steps):
        for _ in range(steps):
            u[...] = periodic(u) % 3

    jitted, ours, theirs = fx.jit(advance, device="cpu", strict=True), GRID.copy(), GRID.copy()
    for steps in (300, 900):
        before = fx.stats()
        jitted(ours, steps)
        advance(theirs, steps)
        assert_array_equal(ours, theirs)
    assert (fx.stats().compiles, fx.stats().cache_loads) == (before.compiles, before.cache_loads)


@pytest.fixture(params=["boxes on the CPU", "picked on the CPU", "boxes on the device", "picked on the device"])
def at_any_size(request, monkeypatch):
    how, _, where = request.param.partition(" on ")
    if request.param == "picked on the CPU":  # whose kernels are quick to compile
        monkeypatch.setattr("fusion._run.dispatch.in_boxes", lambda outputs, _: by_position(outputs, 1 << 20, 1 << 20))
    elif how == "boxes":
        monkeypatch.setattr("fusion._plan.costs.BOXES_ON_HOST", 2)
        monkeypatch.setattr("fusion._plan.costs.BOXES_ON_DEVICE", 2)
        monkeypatch.setattr("fusion.core.edges._LEAST_INTERIOR", 2)
        monkeypatch.setattr("fusion.core.edges._THINNESS", 2)
    with fx.use_device("cpu" if where == "the CPU" else best_backend().info.name):
        yield


def random_joins(rng, shape):
    """A function of an array of this shape, which it may write to."""
    lines, names = [], ["x"]
    for n in range(rng.randint(2, 6)):
        a, b, axis = rng.choice(names), rng.choice(names), rng.randrange(len(shape))
        lead, cut = ":, " * axis, rng.randint(0, shape[axis])
        window = ", ".join(f"{start}:{start + extent}" for extent in shape for start in [rng.randint(0, 2)])
        value = rng.choice(
            [
                f"np.roll({a}, {rng.randint(-2, 2)}, {rng.choice([axis, axis, None])})",
                f"np.pad({a}, 1, {rng.choice(['constant', 'edge', 'wrap', 'symmetric'])!r})[{window}]",
                f"np.concatenate([{a}[{lead}{cut}:], 2 * {b}[{lead}:{cut}]], {axis})",
                f"np.flip({a}, {axis})",
                f"{a} - {b}.max({axis}, keepdims=True)",
                "np.ones_like(x)",
            ]
        )
        lines.append(f"v{n} = {value}{rng.choice(['', f' + {b}', f' * 2 - {a}'])}")
        names.append(f"v{n}")
        if rng.random() < 0.3:
            lines.append(f"{rng.choice(names)}[{lead}{cut}:] = {rng.choice(names)}[{lead}{cut}:] + 1")
    lines.append(f"return {names[-1]} + {rng.choice(names)}, {rng.choice(names)} * 2")
    namespace = {"np": np, "__name__": __name__}
    exec("def function(x):\n    " + "\n    ".join(lines), namespace)
    return namespace["function"], lines


@pytest.mark.parametrize("seed", range(12))
def test_random_joins(at_any_size, seed):
    rng = random.Random(seed)
    shape = rng.choice([(9,), (5, 7), (1, 6), (4, 3, 5)])
    function, lines = random_joins(rng, shape)
    x = np.random.default_rng(seed).integers(-9, 9, shape).astype(np.float32, order=rng.choice("CCF"))
    ours = x.copy("K")
    np.testing.assert_equal((fx.jit(function, strict=True)(ours), ours), (function(x), x), "\n".join(lines))


@pytest.mark.parametrize("seed", range(9000, 9006))
def test_random_programs(at_any_size, seed, request):
    program = random_program(seed, 10)
    # A device gets a copy of an array with gaps, so NumPy must make a view of one that is returned.
    check_jitted(program, impure=False, strict="device" not in request.node.callspec.id)
    check_lazy(program)


@pytest.mark.parametrize("shape", [(4, 3, 6), (3, 4, 14)])
def test_padding_in_three_dimensions(device, shape):
    """Seven pieces with up to six edges each, on which a driver's compiler has aborted."""
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_array_equal(fx.pad(x, 1, constant_values=9), np.pad(x, 1, constant_values=9))
