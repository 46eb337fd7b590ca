"""The array API standard's extension for linear algebra."""

from fusion._operator import numpy_operator, respelled
from fusion._ops import standard

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

cholesky = numpy_operator("linalg.cholesky")
cross = numpy_operator("linalg.cross")
det = numpy_operator("linalg.det")
diagonal = numpy_operator("linalg.diagonal")
eig = respelled("linalg.eig", standard.eig)
eigh = numpy_operator("linalg.eigh")
eigvals = respelled("linalg.eigvals", standard.eigvals)
eigvalsh = numpy_operator("linalg.eigvalsh")
inv = numpy_operator("linalg.inv")
matmul = numpy_operator("linalg.matmul")
matrix_norm = numpy_operator("linalg.matrix_norm")
matrix_power = numpy_operator("linalg.matrix_power")
matrix_rank = numpy_operator("linalg.matrix_rank")
matrix_transpose = numpy_operator("linalg.matrix_transpose")
norm = numpy_operator("linalg.norm")
outer = numpy_operator("linalg.outer")
pinv = respelled("linalg.pinv", standard.pinv)
qr = numpy_operator("linalg.qr")
slogdet = numpy_operator("linalg.slogdet")
solve = numpy_operator("linalg.solve")
svd = numpy_operator("linalg.svd")
svdvals = numpy_operator("linalg.svdvals")
tensordot = numpy_operator("linalg.tensordot")
trace = numpy_operator("linalg.trace")
vecdot = numpy_operator("linalg.vecdot")
vector_norm = numpy_operator("linalg.vector_norm")
