"""A step of the Adam optimiser. One kernel updates the caller's three arrays in place."""

import numpy as np

import fusion as fx
from examples.command_line import main


@fx.jit
def adam_step(weights, gradient, mean, square, step, rate=1e-3, beta1=0.9, beta2=0.999):
    """Move the weights, and the running `mean` and `square` of their gradient. Steps count from 1."""
    mean *= beta1
    mean += (1 - beta1) * gradient
    square *= beta2
    square += (1 - beta2) * gradient**2
    weights -= rate * (mean / (1 - beta1**step)) / (np.sqrt(square / (1 - beta2**step)) + 1e-8)


def make_arguments(rng, size):
    weights, gradient, mean = (rng.standard_normal(size, np.float32) for _ in range(3))
    return weights, gradient, mean, rng.random(size, np.float32), 10


if __name__ == "__main__":
    main(adam_step, make_arguments, size=4_000_000)
