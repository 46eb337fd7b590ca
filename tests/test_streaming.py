"""Arrays that are too large for 32-bit indices, for a device's buffers, or for its memory."""

import dataclasses
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusion as fx
from fusion._run import devices, streaming
from tests.processes import python

LARGEST = 1 << 16
RNG = np.random.default_rng(0)


def values(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture
def backend(device):
    if device == "cpu":
        pytest.skip("the CPU works on host arrays where they lie")
    return devices.resolve(device).backend


@pytest.fixture
def allocations(backend, monkeypatch):
    """The sizes of the buffers that are asked of the device."""
    sizes, allocate = [], backend.allocate

    def noting(shape, dtype):
        sizes.append(int(np.prod(shape)) * dtype.itemsize)
        return allocate(shape, dtype)

    monkeypatch.setattr(backend, "allocate", noting)
    return sizes


@pytest.fixture
def small(backend, allocations, monkeypatch):
    backend.synchronize()
    backend.pool.trim(0)
    monkeypatch.setattr(backend, "largest_buffer", LARGEST)
    yield
    assert allocations


def split(function):
    """Jitted so that it is not one region."""
    calls = []

    def impure(*args):
        calls.append(1)
        return function(*args)

    return fx.jit(impure)


def several_outputs(x, row, column):
    return x * row + column, (x > row).astype(np.int8)


def into_out(x, out):
    np.multiply(x, 3, out=out)


def in_place(x, y):
    x *= y
    x[1:] += x[:-1]
    y[::-3] = 7
    return x - y


def strided_update(x):
    x[:, 1::2] += x.T[: x.shape[0], 1::2]


TABLE = values(256)
PROGRAMS = {
    "rows": (several_outputs, lambda: (values(301, 257), values(257), values(301, 1))),
    "long rows": (several_outputs, lambda: (values(3, 50_001), values(50_001), values(3, 1))),
    "layouts": (lambda x, y: x + y[::-1, ::2], lambda: (values(257, 301).T, values(301, 514))),
    "outer": (lambda x, y: x[:, None] * y, lambda: (values(700), values(301))),
    "out": (into_out, lambda: (values(100_003), values(100_003))),
    "in place": (in_place, lambda: (values(100_003), values(100_003))),
    "strided update": (strided_update, lambda: (values(300, 300),)),
    "positions": (lambda x: x + np.arange(x.size, dtype=np.float32), lambda: (values(100_003),)),
    "table": (
        lambda table, codes: table[codes],
        lambda: (
            TABLE,
            RNG.integers(0, 256, 100_003, np.uint8),
        ),
    ),
    "small reduction": (lambda x, y: x - y.max(), lambda: (values(100_003), values(99))),
    "many": (lambda *xs: sum(xs[1:], xs[0]), lambda: tuple(values(20_000) for _ in range(40))),
}


@pytest.mark.parametrize("jit", [fx.jit, split])
@pytest.mark.parametrize("name", PROGRAMS)
def test_host_arrays_larger_than_a_buffer_stream(small, name, jit):
    function, make = PROGRAMS[name]
    jitted = jit(function)
    for _ in range(2):
        args = make()
        copies = [arg.copy("K") for arg in args]
        np.testing.assert_equal(jitted(*args), function(*copies))
        np.testing.assert_equal(list(args), copies)
    explanation = jitted.explain(*args)
    assert not explanation.fallbacks and all(kernel.device != "cpu" for kernel in explanation.kernels)


def test_single_calls_and_arrays_stream(small):
    x, out = values(300, 257), np.empty((300, 257), np.float32)
    assert fx.add(x, x[0], out=out) is out
    assert_array_equal(out, x + x[0])
    assert_array_equal((fx.asarray(x[0]) + x) * 2, out * 2)


def test_joins_stream(small):
    def smooth(u):
        return np.pad(u + np.roll(u, 1, 0), 1)

    x = values(300, 301)
    assert_array_equal(fx.jit(smooth, strict=True)(x), smooth(x))


def test_a_bad_index_in_a_late_chunk_is_reported(small):
    take, positions = fx.jit(lambda table, positions: table[positions]), RNG.integers(0, 256, 100_003)
    assert_array_equal(take(TABLE, positions), TABLE[positions])
    positions[-1] = 256
    with pytest.raises(IndexError, match="256"):
        take(TABLE, positions)


def centre(x):
    x -= x.max()


@pytest.mark.parametrize("jit", [fx.jit, split])
def test_other_work_that_is_too_large_is_a_clear_error(small, jit):
    x = values(300, 300)
    before = x.copy()
    for function in (np.sum, centre, lambda x: x @ x, lambda x: x[np.array([5, 1])]):
        with pytest.raises(fx.DeviceError, match=r'largest buffer has 65,536 bytes.*device="cpu"'):
            jit(function)(x)
    with pytest.raises(fx.DeviceError, match="its largest is 65,536 bytes"):
        fx.asarray(x)
    assert_array_equal(x, before)
    assert jit(np.max)(x[:9]) == x[:9].max()


@pytest.mark.parametrize("jit", [fx.jit, split])
def test_mapped_files_stream(allocations, tmp_path, monkeypatch, jit):
    monkeypatch.setattr(streaming, "_CHUNK_BYTES", LARGEST)
    x = values(100_003)
    np.save(tmp_path / "x.npy", x)
    source = np.load(tmp_path / "x.npy", mmap_mode="r")
    target = np.memmap(tmp_path / "out", np.float32, "w+", shape=x.shape)
    jit(into_out)(source, target)
    target.flush()
    assert_array_equal(np.fromfile(tmp_path / "out", np.float32), x * 3)
    assert_array_equal(jit(lambda x: x * 3)(np.asarray(source)[5:]), x[5:] * 3)
    assert 0 < max(allocations) <= LARGEST
    assert jit(np.max)(source) == x.max()  # which fits, and is sent whole


def test_a_warm_call_streams_once_the_device_has_filled_up(backend, allocations, monkeypatch):
    in_use = backend.pool.held_bytes - backend.pool.idle_bytes()
    monkeypatch.setattr(backend, "info", dataclasses.replace(backend.info, memory=in_use + (32 << 20)))
    triple, x = fx.jit(lambda x: x * 3), values(1 << 21)
    assert_array_equal(triple(x), x * 3)
    assert max(allocations) == x.nbytes
    held = fx.asarray(np.zeros(26 << 20, np.uint8))
    allocations.clear()
    assert_array_equal(triple(x), x * 3)
    assert held.nbytes + 2 * max(allocations) < 32 << 20


def test_work_goes_on_after_the_device_runs_out_of_memory(backend, monkeypatch):
    from fusion.gpu_kernels.driver import pyopencl

    backend.synchronize()
    backend.pool.trim(0)
    cl, limit = pyopencl(), backend.pool.held_bytes + (8 << 20)
    create = cl.Buffer

    def small_device(context, flags, size):
        """PoCL takes host memory until the system has none, and a GPU may be shared with others."""
        if backend.pool.held_bytes + size > limit:
            record = cl._cl._ErrorRecord("clCreateBuffer", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
            raise cl.MemoryError(record)
        return create(context, flags, size)

    monkeypatch.setattr(cl, "Buffer", small_device)
    x, triple = values(1 << 18), fx.jit(lambda x: x * 3)
    a, held = fx.asarray(x), []
    with pytest.raises(fx.DeviceError, match="out of memory"):
        for _ in range(9):
            held.append(triple(a))
    late = a * 3
    with pytest.raises(fx.DeviceError, match="out of memory"):
        fx.evaluate(late)
    del held[1:]
    for result in (late, held[0], triple(a), triple(x)):
        assert_array_equal(result, x * 3)


def test_a_real_limit_of_the_driver(backend, device):
    if "pocl" not in backend._device.platform.version.lower():
        pytest.skip("only PoCL can be told how much memory it has")
    script = """
from fusion._run import devices
backend = devices.resolve("opencl").backend
assert backend.largest_buffer <= backend.info.memory <= 1 << 30  # PoCL 7 lets one buffer take it all
x = np.zeros(backend.largest_buffer + 4321, np.uint8)
x[::4099] = 3
x[-1] = 5
@fx.jit
def step(x):
    x += 1
step(x)
print(x[-1], x.sum(dtype=np.int64) - x.size == 3 * len(x[::4099]) + 5)
"""
    assert python(script, POCL_MEMORY_LIMIT=1, FUSION_DEVICE=device) == ["6", "True"]


BEYOND = 2**32 + 2**16 + 5


@pytest.mark.skipif(sys.platform != "linux", reason="counts on pages of zeros that take no memory")
def test_more_than_2_to_the_32_elements_in_memory(device):
    if device != "cpu" and devices.resolve(device).backend.info.type != "gpu":
        pytest.skip("a copy would take 4 GiB of the host's memory")
    x = np.zeros(BEYOND, np.uint8)
    x[[5, 2**31 + 5, 2**32 + 5, -1]] = 1, 2, 4, 8
    x = x if device == "cpu" else fx.asarray(x)

    @fx.jit(strict=True)
    def probe(x, positions):
        return x.argmax(), x[positions], x[5 :: 2**31] + 1, x[::-1][:2] + 1, x[5:].reshape(-1, 2**16)[:, 0] * 2

    last, taken, stepped, ends, column = map(np.asarray, probe(x, np.array([2**32 + 5, -1, 5])))
    assert (last, taken.tolist(), stepped.tolist(), ends.tolist()) == (BEYOND - 1, [4, 8, 1], [2, 3, 5], [9, 1])
    assert {int(n): column[n] for n in np.flatnonzero(column)} == {0: 2, 2**15: 4, 2**16: 8}

    @fx.jit(strict=True)
    def write(x):
        x[5 :: 2**31] += 16

    write(x)
    assert np.asarray(x[5 :: 2**31]).tolist() == [17, 18, 20]


def test_positions_beyond_2_to_the_32(device):
    def sparse_range(x):
        return np.arange(2**40)[2**32 - 7 :: 2**33] + x

    assert_array_equal(fx.jit(sparse_range, strict=True)(np.ones(1, int)), np.arange(2**32 - 6, 2**40, 2**33))


def test_more_than_2_to_the_32_iterations(device):
    if device != "cpu" and devices.resolve(device).backend.info.type != "gpu":
        pytest.skip("takes PoCL half a minute")
    rows, columns = np.zeros((2**16 + 3, 1), np.uint8), np.zeros(2**16 + 1, np.uint8)
    rows[-2], columns[7] = 1, 1
    position = fx.jit(lambda rows, columns: (rows + columns).argmax(), strict=True)(rows, columns)
    assert position == (rows.size - 2) * columns.size + 7 > 2**32


def test_writes_at_indices_stream_in_order(small):
    def write(last, counts, ids, x):
        last[ids] = x
        np.add.at(counts, ids, 1)

    ids, x = RNG.integers(0, 50, 40_001, np.int32), values(40_001)
    actual, expected = ([np.zeros(50, np.float32), np.zeros(50, np.int32)] for _ in range(2))
    fx.jit(write, strict=True)(*actual, ids, x)
    write(*expected, ids, x)
    assert_array_equal(actual, expected)
