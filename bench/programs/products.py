"""Matrix products, where NumPy has its BLAS: by vectors, with few rows, symmetric, small, and in longer programs."""

import numpy as np


def matrix_by_vector(a, v):
    return a @ v


def vector_by_matrix(a, v):
    return v @ a


def normal_equations(a, x):
    return (a @ x) @ a


def biconjugate_step(a, p, r):
    return a @ p, r @ a


def few_rows(x, w):
    return x @ w


def gram_of_columns(a):
    return a.T @ a


def gram_of_rows(a):
    return a @ a.T


def small_product(a, b):
    return a @ b


def scaled_product(a, b, c, alpha, beta):
    c[:] = alpha * a @ b + beta * c


def rotated_points(rotation, points):
    return rotation @ points


def projection(data, components):
    return data @ components


def stack_of_products(a, b):
    return a @ b


def row_products(a, b):
    return np.einsum("ij,ij->i", a, b)


def covariance(data):
    centred = data - data.mean(axis=0)
    return centred.T @ centred / (len(data) - 1)


def perceptron(x, w1, b1, w2, b2):
    scores = np.maximum(x @ w1 + b1, 0) @ w2 + b2
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def arrays(*shapes, dtype=np.float64):
    """A maker of arrays. Large ones repeat a million random numbers, which is quicker than drawing them all."""
    return lambda rng: tuple(np.resize(rng.standard_normal(1_000_003, dtype), shape) for shape in shapes)


PROGRAMS = {
    matrix_by_vector: arrays((6000, 6000), 6000, dtype=np.float32),
    vector_by_matrix: arrays((6000, 6000), 6000),
    normal_equations: arrays((11000, 11000), 11000),
    biconjugate_step: arrays((11000, 11000), 11000, 11000),
    few_rows: arrays((8, 30000), (30000, 10000), dtype=np.float32),
    gram_of_columns: arrays((3000, 1500)),
    gram_of_rows: arrays((2000, 2000), dtype=np.float32),
    small_product: arrays((64, 64), (64, 64)),
    scaled_product: lambda rng: (*arrays((1000, 1200), (1200, 1100), (1000, 1100))(rng), 1.5, 1.2),
    rotated_points: arrays((3, 3), (3, 500_000)),
    projection: arrays((100_000, 30), (30, 10)),
    stack_of_products: arrays((2000, 20, 20), (2000, 20, 20)),
    row_products: arrays((100_000, 30), (100_000, 30)),
    covariance: arrays((20000, 300)),
    perceptron: arrays((256, 784), (784, 512), 512, (512, 10), 10, dtype=np.float32),
}
