"""The Gray-Scott model of two chemicals that react and diffuse. Each time step is one kernel."""

import numpy as np

import fusion as fx
from examples.command_line import main


def laplacian(field):
    return field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:] - 4 * field[1:-1, 1:-1]


def advance(u, v, next_u, next_v, feed, kill):
    inner_u, inner_v = u[1:-1, 1:-1], v[1:-1, 1:-1]
    reaction = inner_u * inner_v**2
    next_u[1:-1, 1:-1] = inner_u + 0.16 * laplacian(u) - reaction + feed * (1 - inner_u)
    next_v[1:-1, 1:-1] = inner_v + 0.08 * laplacian(v) + reaction - (feed + kill) * inner_v


@fx.jit
def simulate(u, v, steps, feed=0.035, kill=0.06):
    """The two concentrations after so many steps. The borders keep their values."""
    current, spare = (u.copy(), v.copy()), (u.copy(), v.copy())
    for _ in range(steps):
        advance(*current, *spare, feed, kill)
        current, spare = spare, current
    return current


def make_arguments(rng, size):
    seeded = rng.random((size, size)) < 0.1
    return np.where(seeded, 0.5, 1).astype(np.float32), np.where(seeded, 0.25, 0).astype(np.float32), 20


if __name__ == "__main__":
    main(simulate, make_arguments, size=1000)
