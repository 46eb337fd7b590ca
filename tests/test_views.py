"""Views, joins, gathers and new arrays."""

import numpy as np
import pytest
from numpy import asarray, float32, zeros

import fusion as fx
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

VIEWS = """
    x[1], x[-1, 2:], x[::-1, 0], x[..., None, ::-3], x[4:1:-2], x[9:], x[1, 2, ...], x[()], x[np.int8(2)]
    x[1, 2], (x * 2)[-1, -1], n.sum()[None], x.max()[()]
    x.T, cube.mT, cube.transpose(1, 0, 2), np.transpose(cube, (-1, 0, 1)), np.permute_dims(cube, (2, 1, 0))
    x.reshape(7, 5), x.reshape(-1), f.reshape(-1), f.reshape(35, order="F"), cube[:, ::2].reshape(4, 9)
    x.reshape((7, 5), order="f"), f.reshape(7, 5, order="A"), v.reshape(3, 4, order="F"), np.reshape(x, 35, copy=True)
    x.ravel(), f.ravel("K"), f.ravel("A"), x.flatten("F"), x[::-1].ravel("K"), np.broadcast_to(v, (2, 12)).ravel("K")
    np.swapaxes(cube, 0, -1), np.moveaxis(cube, (0, 1), (-1, 0)), np.rollaxis(cube, 2), np.matrix_transpose(cube)
    np.expand_dims(x, (0, -1)), np.squeeze(x[:1, None]), x[:1, :1].squeeze(axis=1), np.atleast_3d(v, x)
    np.broadcast_to(v, (3, 12)), np.broadcast_to(x[:, :1], (2, 5, 4)), np.add(*np.broadcast_arrays(v, v[:, None]))
    np.flip(cube), np.flip(cube, (0, 2)), np.flipud(x), np.fliplr(x), [np.rot90(cube, k, (2, 0)) for k in range(-1, 4)]
    np.split(v, 3), np.split(x, [1, 3, 9], axis=-1), np.array_split(x, 3, 1), np.split(v, [5, 2])
    np.hsplit(v, 2), np.vsplit(cube, 2), np.dsplit(cube, 3), np.unstack(cube, axis=-1), list(x)
    sliding_window_view(v, 4), sliding_window_view(x, (2, 3))[::2, ::2], sliding_window_view(cube, (2, 2), (1, 1))
    sliding_window_view(x * 2, (3, 3)).max(axis=(2, 3))
    np.diagonal(x), np.diagonal(cube, -1, 2, 1), np.diag(x, 3), np.diag(x, 9), np.diag(v, -2)
    (x + y).T.reshape(-1)[3:30:4] * 2
    (x * 2)[::-1, 1:] + (x * 2)[:, :-1]
    x + f, f * 2, x[::-1, 0] + 1
    np.ascontiguousarray((image / np.float32(255)).transpose(2, 0, 1)), np.asfortranarray(x + 1)
    np.shape(x), np.ndim(x), np.size(x, 1), len(cube), np.zeros(2, np.result_type(x, n))
"""

JOINS = """
    np.concatenate([x, y * 2, n]), np.concat((x, f), axis=-1)
    np.concatenate([x, v], axis=None), np.concatenate([nothing, x[:, :3]]), np.concatenate([v, [1, 2]])
    np.concatenate([n, n], dtype="float32"), np.concatenate([x[:2], x[:3]], out=y)
    np.stack([x, y, x + y], -1), np.stack([v.min(), v.max()]), np.array([[v[0], 1], [v[1], v[2]]])
    np.vstack([v, v]), np.hstack([x, y]), np.hstack([v, v[0]]), np.dstack([x, y]), np.column_stack([v[:5], x])
    np.append(v, 3), np.append(x, y, 0)
    np.pad(x, 1), np.pad(n, ((0, 2), (3, 1)), constant_values=((1, 2), (3, 4.5))), np.pad(f, (1, 2))
    np.pad(v, 2, constant_values=v.max()), np.pad(mask, 1, constant_values=True), np.pad(v, 1, constant_values=np.nan)
    [np.pad(x, (2, 1), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    [np.pad(v[:3], (7, 4), mode) for mode in ("reflect", "symmetric", "wrap")], np.pad(v[:1], 2, "reflect")
    np.pad(image, 1, constant_values=-1), np.pad(x, 1, constant_values=(v[0], v[1]))
    np.roll(x, 3), np.roll(x, -9, 1), np.roll(f, (1, 2), (0, 1)), np.roll(x, (1, 2), 0), np.roll(x, 5, 0)
    np.roll(nothing, 1, 0), np.roll(x, 1, (0, 1))
    np.diff(x), np.diff(n, 2, 0), np.diff(mask), np.diff(image), np.diff(v, prepend=0, append=v[:2]), np.diff(v, 0)
    np.tile(v, (2, 2)), np.tile(x, 2), np.repeat(x, 2), x.repeat(3, axis=0), np.repeat(v, 0)
    np.meshgrid(v, ids), np.meshgrid(v, ids, v[:2], indexing="ij", sparse=True)
    np.tril(x), np.triu(n, 2), np.triu(cube, -1), np.tril(mask, 99)
    np.gradient(x), np.gradient(n, 0.1, axis=1), np.gradient(cube, 2, 0.3, axis=(0, 2)), np.gradient(v[:2])
    np.polyval([0.5, -2, 3], x), np.polyval(v[:4], x), np.polyval([2, 1], n), np.polyval(v[:3], 2.0)
    np.cross(cube, cube[::-1]), np.cross(cube, [0, 0, 1]), np.cross(x[:3], y[:3], axis=0)
"""

GATHERS = """
    v[ids], x[ids], x[:, ids], x[ids, ids], x[ids[:, None], ids], x[[0, -1]], v[n]
    cube[ids % 4, :, ids % 3], cube[1, :, ids % 3], cube[:, ids, 1], cube[None, ..., ids % 3], cube[:, 1, ..., [0]]
    (x * y)[ids] + 1, x.T[::-1][ids]
    np.arange(256, dtype="float32")[image], (np.arange(300) * 2)[image], np.linspace(0, 1, 256)[::-1][image]
    v[ids[:0]], x[:, ids[:0]], v[v.argmax()], x[ids[0], ids[1]], x[v[:5].argmin()] * y[:, ids[0], None]
    np.take(x, ids), np.take(x, ids, 1), x.take(2, axis=0), np.take(v, 3), np.take(v, ids, out=y[0, :6])
    np.take(v, n * 3, mode="wrap"), np.take(v, n * 3, mode="clip"), np.take(v, image, mode="wrap"), v.take(mask)
    np.take_along_axis(x, n % 7, 1), np.take_along_axis(x, x.argmax(0)[None], 0), np.take_along_axis(x[:1], n % 7, -1)
    np.isin(n, [1, -3, 4]), np.isin(n, ids, invert=True), np.isin(image, n)
    np.select([x > 1, x < -1], [x, n], 0.5), np.nan_to_num(holes, nan=2), np.isclose(x, x + y * 1e-5)
    np.subtract.outer(v, ids), np.maximum.outer(x, v), np.outer(v, x)
"""

CREATIONS = """
    np.zeros((2, 3)) + v[:3], np.ones(12, "int8") * v, np.full((2, 12), 2.5, order="F") + v, np.full(3, v[0])
    np.zeros_like(f), np.ones_like(x, "uint8"), np.full_like(n, 2.7), np.full_like(x, v[:7]), np.zeros_like(x, shape=3)
    np.arange(12) + v, np.arange(1, 2.15, 0.1) * v, np.arange(20, -4, -2, dtype="int16") * v, np.arange(2) + v[:2]
    np.asarray(x), np.asarray(x, "float64"), np.array(f), np.array(v, ndmin=3), np.asarray(f, order="C")
    np.array([f, f]), np.asarray([ids[0] + 2**60, 0.5], "int64"), np.full(3, v[None, :3])
    np.ascontiguousarray(x), np.ascontiguousarray(f), np.asfortranarray(f), np.ascontiguousarray(x.max())
    np.float32(n), np.float64(x[0, 0]), np.int16(x * 9), np.bool_(n), np.uint8(n)
    x.astype("float16"), x.astype("float32", copy=False), np.astype(mask, "int8"), f.copy(), np.copy(f)
"""

ERRORS = """
    x[5]
    x[0, -8]
    x[0, 0, 0]
    x[..., ...]
    x[1.0]
    x[::0]
    x[v]
    x[mask[:2]]
    x[ids + 1]
    x[:, ids - 3]
    x[[0, 5]]
    x[ids, ids[:2]]
    v[image]
    nothing[ids]
    np.take(v, ids * 3)
    np.take(v, v)
    np.take(x, ids, 2)
    np.take_along_axis(x, n, 1)
    x.reshape(4, -1)
    np.reshape(f, -1, copy=False)
    x.reshape(35, order="K")
    x.transpose(0, 0)
    cube.transpose(0, 1)
    np.swapaxes(x, 0, 2)
    np.moveaxis(x, 0, (0, 1))
    np.squeeze(x, 0)
    np.expand_dims(x, 3)
    np.broadcast_to(x, (7, 5))
    np.flip(x, 2)
    np.fliplr(v)
    np.split(v, 5)
    sliding_window_view(v, 13)
    np.diagonal(v)
    np.diag(cube)
    np.concatenate([x, v])
    np.concatenate([x, x.T])
    np.concatenate([x, y], 2)
    np.concatenate([v[0], v[1]])
    np.concatenate([x, y], dtype="int32")
    np.stack([x, x.T])
    np.pad(x, -1)
    np.pad(x, 1.5)
    np.pad(x, (1, 2, 3))
    np.pad(x, 1, "sideways")
    np.roll(x, 1, 2)
    np.diff(x, -1)
    np.repeat(x, -1)
    np.gradient(x[:1])
    np.zeros((-1, 7)) + x
    np.full_like(image, 300)
    np.array([image[0, 0, 0], 300], "uint8")
    np.array([v, v], copy=False)
    np.pad(n, 1, constant_values=np.nan)
    np.take_along_axis(x, n[:2] % 7, 1)
    x.astype("int32", casting="safe")
    np.asarray(f, order="C", copy=False)
"""


@pytest.mark.parametrize("snippets", [VIEWS, JOINS, GATHERS, CREATIONS], ids=["views", "joins", "gathers", "creations"])
def test_results_are_numpys(device, snippets):
    assert_all(assert_agrees, snippets, device)


def test_errors_are_numpys(device):
    assert_all(assert_raises_as_numpy, ERRORS, device)


def test_an_index_out_of_bounds_is_named_on_every_call(device):
    pick = fx.jit(lambda table, ids: table[ids] * 2, strict=True)
    table = np.arange(5, dtype=np.float32)
    assert pick(table, np.array([4, -5])).tolist() == [8, 0]
    for index in (5, -6, 2**32 + 1):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds for axis 0 with size 5"):
            pick(table, np.array([0, index]))


def test_views_of_intermediates_are_not_copied(device):
    def shuffled(x):
        left, right = np.split(np.flip(np.moveaxis((x * 2).reshape(6, 4, 10), 0, -1), 1), 2, axis=-1)
        return np.ascontiguousarray(left[None, 1:] - right[:-1])

    (kernel,) = fx.jit(shuffled).explain(np.ones((24, 10), np.float32)).kernels
    assert kernel.bytes_written == 3 * 10 * 3 * 4


def test_pieces_are_computed_in_their_places(device):
    (kernel,) = fx.jit(lambda x: np.stack([x + 1, x * 2, -x], axis=-1)).explain(np.ones(100, np.float32)).kernels
    assert kernel.bytes_written == 100 * 3 * 4


def test_names_imported_from_numpy_are_traced(device):
    def framed(x):
        frame = zeros(len(x) + 2, float32)
        frame[1:-1] = float32(asarray(x))
        return frame

    assert fx.jit(framed, strict=True)(np.arange(1, 4)).tolist() == [0, 1, 2, 3, 0]


def test_foreign_byte_order_and_unaligned_memory(device):
    swapped = np.array([1, 256, 65535], ">u2")
    unaligned = np.frombuffer(b"\0" + np.array([1, 2, 3], np.float32).tobytes(), np.float32, offset=1)
    assert fx.jit(lambda a, b: a[::-1] + b)(swapped, unaligned).tolist() == [65536, 258, 4]
