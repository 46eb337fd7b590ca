"""Awkward host arrays, DLPack and PyOpenCL."""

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
    source[:] = np.from_dlpack(x)[:] = -1
    np.testing.assert_array_equal(np.from_dlpack(pending.T), X.T * 2, strict=True)
    np.testing.assert_array_equal(fx.asarray(OnlyDLPack(X)), x)
    with pytest.raises(BufferError, match="copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(TypeError, match="DLPack"):
        fx.from_dlpack([1])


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
