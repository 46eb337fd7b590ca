"""numpy.einsum."""

import numpy as np
import pytest

import fusion as fx
from tests.snippets import assert_agrees, assert_all, assert_raises_as_numpy

FORMS = """
    np.einsum("ij,kj->ik", x, y)
    np.einsum("ij,ij->i", x, y)
    np.einsum("ij,kj->ki", x, f)
    np.einsum(" ij, ij ", x, n)
    np.einsum("ba,Ca", x, y)
    np.einsum("ij->", x)
    np.einsum("ij->ji", x)
    np.einsum("ii->i", x[:, :5])[:] = 0; x
    np.einsum("ii", n[:, 2:])
    np.einsum("", x[0, 0, ...])
    np.einsum("i,j", v, ids)
    np.einsum(",ij", 2.5, x)
    np.einsum("...c,c", image, image[0, 0])
    np.einsum("i...,...->...i", cube, cube[0, :1])
    np.einsum("bqd,bkd->bqk", cube, cube[:, :5])
    np.einsum("abc,dbc->da", cube, cube[:3])
    np.einsum("abc,dc->ad", cube, cube[0])
    np.einsum("ij,kj", x[:, :1], y)
    np.einsum("ij,kj", x[:1], y)
    np.einsum("ij,kj", mask, ~mask)
    np.einsum("ij,kj", half, half)
    np.einsum("ij,ij->j", n, n, dtype="float64")
    np.einsum("ij,ik", nothing, nothing), np.einsum("ij,kj", nothing, nothing)
    np.einsum("ij,jk,ik->i", x, y.T @ y, f)
    np.einsum("ij,kj,kl->il", x, y, f, optimize=True)
"""
MISFITS = """
    np.einsum("ij,jk", x, y)
    np.einsum("ii", x)
    np.einsum("ii", x[:1])
    np.einsum("i", x)
    np.einsum("ijk...", x)
    np.einsum("ij,ij", x)
    np.einsum("ij->k", x)
    np.einsum("ij->ii", x)
    np.einsum("i...->i", x)
    np.einsum("i1", x)
    np.einsum("ij->i", x, dtype="int32")
"""


def test_it_agrees_with_numpy(device):
    assert_all(assert_agrees, FORMS, device, roundings=32)


def test_subscripts_that_do_not_fit_raise_numpys_errors():
    assert_all(assert_raises_as_numpy, MISFITS, "cpu")


def nearest(points, centres):
    differences = points[:, None] - centres
    return np.einsum("ijk,ijk->ij", differences, differences).argmin(1)


@pytest.mark.parametrize(
    ("function", "kind"), [(nearest, "reduce"), (lambda a, b: np.tanh(np.einsum("ij,kj->ik", a, b)), "matmul")]
)
def test_it_is_one_kernel_with_the_work_around_it(function, kind):
    arguments = fx.Spec((10**5, 33), "float32"), fx.Spec((256, 33), "float32")
    assert [kernel.kind for kernel in fx.jit(function, device="cpu").explain(*arguments).kernels] == [kind]
