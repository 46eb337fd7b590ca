"""Awkward host arrays, DLPack and PyOpenCL."""

import ctypes
import gc

import numpy as np
import pytest

import fusion as fx

X = np.arange(15, dtype=np.float32).reshape(3, 5)


@fx.jit
def affine(x):
    return np.multiply(x, 2) + 1


def unaligned():
    values = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    values[:] = X
    assert not values.flags.aligned
    return values


@pytest.mark.parametrize(
    "make",
    [X.tolist, lambda: np.frombuffer(X.tobytes(), np.float32), unaligned, lambda: X.astype(">f4")],
    ids=["list", "read-only", "unaligned", "big-endian"],
)
def test_awkward_arrays(make, device):
    x = make()
    np.testing.assert_array_equal(affine(x), affine.__wrapped__(x), strict=True)
    np.testing.assert_array_equal(affine(fx.asarray(x)), affine.__wrapped__(x))
    np.testing.assert_array_equal(fx.negative(x), np.negative(x), strict=True)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack_device__ = values.__dlpack_device__
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


def test_dlpack_never_exposes_what_pending_work_reads(device):
    source = X.copy()
    x = fx.from_dlpack(OnlyDLPack(source))
    pending = x * 2
    source[:] = np.from_dlpack(x, copy=True)[:] = -1
    np.testing.assert_array_equal(np.from_dlpack(pending.T), X.T * 2, strict=True)
    np.testing.assert_array_equal(fx.asarray(OnlyDLPack(X)), x)
    with pytest.raises(BufferError, match="copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(TypeError, match="DLPack"):
        fx.from_dlpack([1])


def flags_of(capsule):
    """The `flags` of a `DLManagedTensorVersioned`, which follow its version and two pointers."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 8 + 2 * ctypes.sizeof(ctypes.c_void_p)).value


def test_an_export_says_what_it_is(device):
    read_only, copied = (
        flags_of(v.__dlpack__(max_version=(1, 0), copy=c)) for v, c in [(np.broadcast_to(X, X.shape), None), (X, True)]
    )
    assert read_only and copied
    for x in (fx.asarray(X), fx.asarray(X)[::-1, 1:] * 2, fx.asarray(X)[:0]):
        assert flags_of(x.__dlpack__(max_version=(1, 0))) == read_only | copied
        assert flags_of(x.__dlpack__(max_version=(2, 0), dl_device=x.__dlpack_device__(), copy=True)) == copied
        assert '"dltensor"' in repr(x.__dlpack__(max_version=(0, 8), copy=True))
        for refused in ({"max_version": None}, {"max_version": (0, 8)}, {"dl_device": (2, 0)}, {"copy": False}):
            with pytest.raises(BufferError):
                x.__dlpack__(**{"max_version": (1, 0), **refused})


class OnAGpu:
    """Gives a copy on the host to whoever asks for one."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert dl_device == (1, 0)
        return X.__dlpack__(max_version=max_version, copy=True)


class BeforeVersionOne(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class CopiesIfAllowed(OnlyDLPack):
    def __dlpack__(self, *, copy=None, **options):
        return self.values.__dlpack__(copy=copy is not False, **options)


@pytest.mark.parametrize("convert", [fx.from_dlpack, fx.asarray])
def test_copy_false_shares_or_raises(convert):
    np.testing.assert_array_equal(convert(OnAGpu(), device="cpu"), X)
    for error in (BufferError, ValueError):
        with pytest.raises(error, match="copied"):
            convert(OnAGpu(), copy=False)
    for producer in (OnlyDLPack, BeforeVersionOne, CopiesIfAllowed):
        source = X.copy()
        shared, copied = convert(producer(source), copy=False), convert(producer(source), copy=True, device="cpu")
        source += 1
        np.testing.assert_array_equal(shared, X + 1)
        np.testing.assert_array_equal(copied, X)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X)
    assert torch.equal(torch.from_dlpack(affine(fx.asarray(tensor.T))), tensor.T * 2 + 1)
    assert torch.equal(torch.from_dlpack(fx.from_dlpack(tensor)[::-1]), tensor.flip(0))
    assert torch.equal(fx.relu(tensor - 3), torch.relu(tensor - 3))
    fx.asarray(tensor, copy=False)[0] = 7
    assert tensor[0].tolist() == [7] * 5


@pytest.fixture
def queue(device):
    if device == "cpu":
        pytest.skip("not an OpenCL device")
    return fx.opencl_queue(device)


def to_device(queue, values):
    import pyopencl.array

    return pyopencl.array.to_device(queue, values)


def test_pyopencl_arrays_come_without_a_copy(queue, device):
    theirs = to_device(queue, X)
    ours = fx.asarray(theirs, copy=False, device=device)
    assert ours.to_pyopencl().base_data.int_ptr == theirs.base_data.int_ptr
    theirs.set(-X)
    np.testing.assert_array_equal(ours + fx.asarray(X), 0 * X)
    np.testing.assert_array_equal(fx.asarray(theirs[1:, ::-2]), -X[1:, ::-2])
    with pytest.raises(ValueError, match="read-only"):
        ours[0] = 1
    fx.array(theirs)[0] = 1
    np.testing.assert_array_equal(theirs.get(), -X)


def test_a_shared_buffer_is_never_lent_again_by_the_pool(queue):
    theirs = to_device(queue, X)
    exported = affine(fx.asarray(theirs)).to_pyopencl()[1:]
    gc.collect()
    others = [affine(fx.asarray(-X)) for _ in range(8)]
    np.testing.assert_array_equal(others[-1], -X * 2 + 1)
    np.testing.assert_array_equal(exported.get(), X[1:] * 2 + 1)
    np.testing.assert_array_equal(theirs.get(), X)


def test_pending_work_runs_before_a_buffer_is_lent(queue):
    ours = fx.asarray(X)
    pending = ours * 2
    ours[1].to_pyopencl().set(-X[1])
    np.testing.assert_array_equal(pending, X * 2)
    np.testing.assert_array_equal(ours[1], -X[1])
    with pytest.raises(fx.DeviceError, match="to_device"):
        fx.asarray(X, device="cpu").to_pyopencl()


def test_a_host_tensor_needs_a_copy_to_reach_a_device(queue, device):
    with pytest.raises(BufferError, match="copy"):
        fx.from_dlpack(X, device=device, copy=False)


def test_pending_work_does_not_see_a_later_write_to_a_shared_buffer(queue):
    def work(x):
        return x * 2, x[1:, ::-2] + 1, x[2, 3], x[[2, 0]], x @ x.T, x.sum(0)

    borrowed, ours = to_device(queue, X), fx.asarray(X)
    for theirs, x in ((borrowed, fx.asarray(borrowed)), (ours.to_pyopencl(), ours)):
        pending = work(x)
        theirs.set(-X)
        for got, expected in zip((*pending, *work(x)), (*work(X), *work(-X)), strict=True):
            np.testing.assert_array_equal(got, expected)


def test_writes_reach_a_buffer_that_was_lent(queue):
    def halve(x):
        x /= 2

    ours, expected = fx.asarray(X), X.copy()
    theirs = ours.to_pyopencl()
    for write in (lambda x: np.negative(x, out=x), lambda x: x[1].fill(7), lambda x: x.sort(0), halve, fx.jit(halve)):
        write(ours)
        write(expected)
        np.testing.assert_array_equal(theirs.get(), expected)
        np.testing.assert_array_equal(ours, expected)
    total = ours.sum()
    total.to_pyopencl().set(np.zeros((), np.float32))
    assert total == expected.sum()


def test_the_users_own_context(queue, device):
    import pyopencl as cl

    context = cl.Context([queue.device])
    first, second = cl.CommandQueue(context), cl.CommandQueue(context)
    for theirs in (to_device(first, X), to_device(second, X)):
        ours = fx.asarray(theirs, copy=False, device=device)
        assert ours.to_pyopencl().base_data.int_ptr == theirs.base_data.int_ptr
        result = affine(theirs)
        assert result.context == context and len(affine.explain(theirs).kernels) == 1
        np.testing.assert_array_equal(result.get(), X * 2 + 1)
        np.testing.assert_array_equal(ours + fx.asarray(X), X * 2)
        np.testing.assert_array_equal(fx.relu(theirs, device=device).get(), X)
