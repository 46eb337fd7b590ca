"""Writes: in place, through views, under masks, and into the caller's arrays."""

import numpy as np
import pytest

import fusion as fx
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

PLAIN = """
    x += y; x *= 2; x -= v[:7]; x /= 3; x
    n //= 2; n %= 3; n <<= 1; n |= 8; n ^= 5; n **= 2; n
    image += 200; half *= x; mask &= x > 0; image, half
    x[1] = 0; x[:, ::2] = y[:, :4]; x[-1, -1] = y.max(); x[0] = [1, 2, 3, 4, 5, 6, 7]; x
    n[...] = x * 4; mask[0] = y[0]; x[2:] = y[None, None, 0]; n
    row = x[2]; row += 1; column = x.T[3]; column *= row[:5]; row, column
    x.reshape(-1)[::3] = 0; f.reshape(-1)[::3] = 0; x, f
    z = x * 2; top = z[:2]; z += 1; top[:, 0] = 9; z, top
    z = np.zeros((7, 9), "float32"); z[1:-1, 1:-1] = x; z[0] = z[1]; z[:, -1] = z[:, 1]; z
    z = np.empty_like(image); z[..., 0], z[..., 1], z[..., 2] = image[..., 2], 7, image[..., 0] // 2; z
    before = x * 2; x[0] = 50; before, x * 2
    first = v[0]; v[0] = 9; total = v.max(); kept = total; total += 1; first, v[0] + 0
    x.fill(2); y[1:].fill(v[0]); np.fill_diagonal(f, 0); x
    row = x[np.array(1)]; row += 1; x
    x[3:3] = 1; nothing += 1; x
"""

OVERLAPPING = """
    v[1:] += v[:-1]; v
    v[:-1] = v[1:]; x[1:] = x[:-1]; v
    v[:] = v[::-1]; x[::-1, ::-1] += x; v
    square = x[:, :5]; square += square.T; x
    x -= x[0]; y /= y[:, -1:]; x
    x -= x.max(axis=0); y -= y.min(); x
    x[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]; x
    v[:6] = v[ids]; ids[:] = ids[ids]; v
    x[0], x[1] = x[1], x[0]; y[0], y[1] = y[1].copy(), y[0].copy(); x
    v[::2] += v[1::2]; v[1::2] -= v[::2]; v
    np.add(v[:-2], v[2:], out=v[1:-1])
    x[...] = np.roll(x, 1, axis=1); x
"""

MASKED = """
    x[x < 0] = 0; n[mask] = 2.9; y[mask] = v[0]; x
    x[mask] = y[mask]; n[n > 0] *= 2; y[y > 0] = -y[y > 0] * x[y > 0]; x
    x[mask[:, 0]] = v[:7]; y[:, mask[0]] = 1; image[image[..., 0] > 99] = [255, 0, 0]; x
    image[image[..., 0] > 99, 1] = 0; x[2, mask[0]] = 5; cube[1, ..., v[:3] > 0] = 7; image
    x[x > 0] **= 2; n[mask] = n[mask] ** 3; x
    mask[1:][mask[1:]] = False; holes[np.isnan(holes)] = -1; mask
    np.multiply(x, 2, out=y), np.negative(x, x), np.add(n, 1, out=f, casting="unsafe")
    np.divide(x, n, out=np.zeros_like(x), where=n != 0), np.sqrt(y, out=y, where=y > 0)
    np.add(v[:7], 1, out=x, where=mask[:, :1]), np.divmod(n, 4, out=(n, None))
    np.clip(x, -1, 1, out=x), np.max(y, axis=0, out=v[:7]), np.nan_to_num(holes, copy=False)
    np.copyto(x, y, where=mask); np.copyto(f, 3); np.putmask(y, y > 0, f * 2); x
"""

THROUGH_NUMPY = """
    x[ids] = 1; y[ids] += 1; np.add.at(v, ids, 1); x * y
    row = x[x[:, 0].argmax()]; row += 1; row, x * 2
    row = x[ids[1]]; x *= 2; row + 1
    x[mask] = np.arange(mask.sum()); x + 1
    z = x * 2; z.sort(axis=1); z[0] = 0; z + 1
    picked = x[mask]; x[...] = 0; picked += 1; picked
"""

ERRORS = """
    n += 0.5; n
    image += 300; image
    image[0] = 300; image
    image[0] = [[300, 1, 1]]; image
    n[0] = np.nan; n
    x[0] = v; x
    v[:7] += x; v
    x[5] = 0; x
    x[mask[:2]] = 0; x
    x[mask] = v[:2]; x
    np.broadcast_to(v, (2, 12))[0] = 1; v
    window = sliding_window_view(v, 3); window += 1; v
    np.diagonal(x)[0] = 1; x
    np.add(x, y, out=v)
    np.add(x, y, out=n)
    np.add(x, y, out=x, where=n)
    np.copyto(n, x)
    np.sum(x, axis=0, out=v)
"""


@pytest.mark.parametrize("snippets", [PLAIN, OVERLAPPING, MASKED], ids=["plain", "overlapping", "masked"])
def test_writes_are_numpys(device, snippets):
    assert_all(assert_agrees, snippets, device)


def test_writes_without_a_kernel_are_numpys(device):
    assert_all(assert_agrees, THROUGH_NUMPY, device, strict=False)


def test_errors_are_numpys(device):
    assert_all(assert_raises_as_numpy, ERRORS, device)


@pytest.mark.parametrize("size", [4, 300_001])
def test_a_write_never_overtakes_a_read(device, size):
    @fx.jit(strict=True)
    def add_into(target, source):
        target += source

    a = np.arange(1, size + 1, dtype=np.int32)
    add_into(a[1:], np.zeros(size - 1, np.int32))  # recorded for arguments that are apart
    add_into(a[1:], a[:-1])
    np.testing.assert_array_equal(a, np.arange(1, 2 * size, 2))


def test_one_array_passed_twice(device):
    @fx.jit(strict=True)
    def bump(a, b):
        a += 1
        return b * 2

    a = np.ones(3, np.float32)
    assert bump(a.copy(), a).tolist() == [2, 2, 2]
    assert bump(a, a).tolist() == [4, 4, 4]


def test_a_read_only_argument_is_refused(device):
    @fx.jit
    def clear(a):
        a[0] = 0

    a = np.ones(3, np.float32)
    clear(a.copy())
    a.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        clear(a)
    assert a.tolist() == [1, 1, 1]


def test_a_bad_index_leaves_the_target_as_numpy_does(device):
    @fx.jit(strict=True)
    def fetch(target, table, ids):
        target += 1
        target[:] = table[ids]

    target = np.zeros(2, np.float32)
    with pytest.raises(IndexError):
        fetch(target, np.full(3, 7, np.float32), np.array([0, 3]))
    assert target.tolist() == [1, 1]


def test_pending_work_does_not_see_a_later_write(device):
    host = np.ones(4, np.float32)
    x = fx.asarray(host)
    y = x * 2 + host
    x[0] = host[0] = 50
    assert x.tolist() == [50, 1, 1, 1]
    assert y.tolist() == [3, 3, 3, 3]


def test_a_small_write_touches_little(device):
    def mark(a):
        a[3, :10] += 1

    (kernel,) = fx.jit(mark).explain(np.zeros((100, 100), np.float32)).kernels
    assert kernel.bytes_read == kernel.bytes_written == 40
