"""Programs rewritten for JAX on the CPU: one `jax.jit` each, with `lax` loops, and float64 where NumPy has it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats

from bench.programs import grids
from bench.programs.library import DIRECTIONS, SHARES

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)

wait = jax.block_until_ready


def upload(value):
    return wait(jnp.array(value)) if isinstance(value, np.ndarray) else value


@jax.jit
def conjugate_gradient(b, tolerance):
    def improve(state):
        x, r, p, residual = state
        padded = jnp.pad(p, 1)
        q = 4 * p - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
        step = residual / jnp.sum(p * q)
        x, r = x + step * p, r - step * q
        following = jnp.sum(r * r)
        return x, r, r + following / residual * p, following

    start = jnp.zeros_like(b), b, b, jnp.sum(b * b)
    return lax.while_loop(lambda state: jnp.sqrt(state[3]) > tolerance, improve, start)[0]


@partial(jax.jit, static_argnames="steps")
def stateful_field(permittivity, steps):
    def step(state, time):
        e, hx, hy = state
        hx, hy = hx - 0.5 * jnp.diff(e, axis=1), hy + 0.5 * jnp.diff(e, axis=0)
        curl = jnp.diff(hy, axis=0)[:, 1:-1] - jnp.diff(hx, axis=1)[1:-1]
        e = e + jnp.pad(0.5 / permittivity[1:-1, 1:-1] * curl, 1)
        e = e.at[100, 100].add(jnp.sin(0.1 * time))
        return (e, hx, hy), jnp.sum(permittivity * e**2)

    n = len(permittivity)
    start = jnp.zeros((n, n)), jnp.zeros((n, n - 1)), jnp.zeros((n - 1, n))
    (e, _, _), energies = lax.scan(step, start, jnp.arange(steps))
    return e, energies


@jax.jit
def implied_volatility(price, strike, years):
    def improve(state):
        spread = state[0] * jnp.sqrt(years)
        d = jnp.log(100 / strike) / spread + spread / 2
        excess = 100 * stats.norm.cdf(d) - strike * stats.norm.cdf(d - spread) - price
        return state[0] - excess / (100 * stats.norm.pdf(d) * jnp.sqrt(years)), jnp.max(jnp.abs(excess))

    return lax.while_loop(lambda state: state[1] > 1e-9, improve, (jnp.full_like(price, 0.3), 1.0))[0]


@jax.jit
def train(hidden, output, images, labels):
    def total_loss(weights, x, y):
        logs = jax.nn.log_softmax(jnp.tanh(x @ weights[0]) @ weights[1])
        return -jnp.take_along_axis(logs, y[:, None], 1).sum()

    def step(weights, batch):
        loss, gradients = jax.value_and_grad(total_loss)(weights, *batch)
        return jax.tree.map(lambda w, gradient: w - 1e-3 * gradient, weights, gradients), loss / 128

    batches = images.reshape(-1, 128, images.shape[1]), labels.reshape(-1, 128)
    weights, losses = lax.scan(step, (hidden, output), batches)
    return losses, *weights


@jax.jit
def tridiagonal(below, middle, above, right):
    def forward(previous, row):
        pivot = row[1] - row[0] * previous[0]
        following = row[2] / pivot, (row[3] - row[0] * previous[1]) / pivot
        return following, following

    def backward(following, row):
        x = row[1] - row[0] * following
        return x, x

    _, rows = lax.scan(forward, (0.0, 0.0), (below, middle, above, right))
    return lax.scan(backward, 0.0, rows, reverse=True)[1]


@jax.jit
def julia(z, limit):
    def step(i, state):
        counts, z = state
        inside = z.real**2 + z.imag**2 <= 4
        return jnp.where(inside, i, counts), jnp.where(inside, z * z + (0.285 + 0.01j), z)

    return lax.fori_loop(0, limit, step, (jnp.zeros(z.shape, int), z))


@partial(jax.jit, static_argnames="cells")
def particles_in_cells(x, v, cells, steps):
    def step(_, state):
        x, v = state
        left = jnp.floor(x).astype(int) % cells
        right, share = (left + 1) % cells, x - jnp.floor(x)
        density = jnp.zeros(cells).at[left].add(1 - share).at[right].add(share)
        field = jnp.cumsum(density * cells / len(x) - 1)
        v = v + 0.1 * (field[left] * (1 - share) + field[right] * share)
        return jnp.mod(x + 0.1 * v, cells), v

    return lax.fori_loop(0, steps, step, (x, v))


@jax.jit
def k_means(points, centres, rounds):
    def improve(state):
        centres, _, done, _ = state
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        moved = jax.ops.segment_sum(points, labels, len(centres)) / jnp.bincount(labels, length=len(centres))[:, None]
        settled = jnp.allclose(moved, centres)
        return jnp.where(settled, centres, moved), labels, done + 1, settled

    start = centres, jnp.zeros(len(points), int), 0, False
    return lax.while_loop(lambda state: (state[2] < rounds) & ~state[3], improve, start)[:2]


@jax.jit
def lattice_flow(f, solid, steps):
    def step(_, f):
        density = f.sum(-1, keepdims=True)
        velocity = f @ DIRECTIONS / density
        along = 3 * velocity @ DIRECTIONS.T
        rest = density * SHARES * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(-1, keepdims=True))
        relaxed = jnp.where(solid[..., None], f[..., ::-1], f + 1.2 * (rest - f))
        return jnp.stack([jnp.roll(relaxed[..., i], shift, (0, 1)) for i, shift in enumerate(DIRECTIONS)], -1)

    return lax.fori_loop(0, steps, step, f)


limited_diffusion = jax.jit(partial(grids.limited_diffusion, xp=jnp))
sea_water = jax.jit(partial(grids.sea_water, xp=jnp))
radiance = jax.jit(partial(grids.radiance, xp=jnp))
