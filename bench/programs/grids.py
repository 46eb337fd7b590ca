"""Long formulas, stencils of stencils, and time loops over grids that are far larger than the cache."""

import numpy as np

# A density as a polynomial in temperature, the root of salinity, and pressure: the degrees of each term.
DEGREES = [(t, s, p) for p in range(5) for s in range(7 - p) for t in range(8 - p - s)]
COEFFICIENTS = dict(zip(DEGREES, np.random.default_rng(7).uniform(-1, 1, len(DEGREES)).tolist(), strict=True))


def horner(x, coefficients):
    total = coefficients[-1]
    for each in coefficients[-2::-1]:
        total = total * x + each
    return total


def sea_water(temperature, salinity, pressure, xp=np):
    """370 operations on three float64 arrays."""
    t, s, p = temperature * 0.025, xp.sqrt(salinity * 0.025 + 0.6), pressure * 1e-4
    volume, slope = (
        horner(
            p,
            [
                horner(
                    s,
                    [
                        horner(t, [COEFFICIENTS[i, j, k] * i**order for i in range(order, 8 - k - j)])
                        for j in range(7 - k - order * 2)
                    ],
                )
                for k in range(5 - order)
            ],
        )
        for order in (0, 1)
    )
    return slope / (volume + 30)


def limited_diffusion(field, rate, xp=np):
    """A Laplacian, its fluxes with those that steepen the field left out, and their divergence."""
    curvature = 4 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    east = curvature[1:, 1:-1] - curvature[:-1, 1:-1]
    east = xp.where(east * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, east)
    north = curvature[1:-1, 1:] - curvature[1:-1, :-1]
    north = xp.where(north * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, north)
    return field[2:-2, 2:-2] - rate * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])


def radiance(wavelength, temperature, radius, xp=np):
    """Planck's law, dimmed by a softened distance."""
    planck = 1.191e8 / (wavelength**5 * xp.expm1(14388.0 / (wavelength * temperature)))
    return planck * (radius * radius + 0.01) ** -1.5 / (1 + temperature / 5000)


def five_points(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u, v = v, u
    return u


def seven_points(u, v, steps):
    for _ in range(steps):
        around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        v[1:-1, 1:-1, 1:-1] = 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:])
        u, v = v, u
    return u


def _two_grids(shape):
    return lambda rng: (rng.random(shape, np.float32), np.zeros(shape, np.float32), 10)


def vertical_diffusion(field, mixing, source):
    """A tridiagonal system in each column, solved slice by slice along the last axis."""
    levels = field.shape[-1]
    factor, partial = np.empty_like(field), np.empty_like(field)
    pivot = 1 + mixing[:, :, 0]
    factor[:, :, 0], partial[:, :, 0] = -mixing[:, :, 0] / pivot, (field[:, :, 0] + source[:, :, 0]) / pivot
    for k in range(1, levels):
        below, above = -mixing[:, :, k - 1], -mixing[:, :, k]
        pivot = 1 - below - above - below * factor[:, :, k - 1]
        factor[:, :, k] = above / pivot
        partial[:, :, k] = (field[:, :, k] + source[:, :, k] - below * partial[:, :, k - 1]) / pivot
    field[:, :, -1] = partial[:, :, -1]
    for k in range(levels - 2, -1, -1):
        field[:, :, k] = partial[:, :, k] - factor[:, :, k] * field[:, :, k + 1]


PROGRAMS = {
    sea_water: lambda rng: tuple(rng.uniform(0, high, 1 << 21) for high in (30, 40, 5000)),
    limited_diffusion: lambda rng: (rng.random((260, 260, 160)), rng.random((256, 256, 160))),
    radiance: lambda rng: tuple(rng.uniform(low, 10 * low, 1 << 22) for low in (0.3, 600, 1)),
    vertical_diffusion: lambda rng: tuple(rng.random((3, 192, 192, 80))),
    five_points: _two_grids((6000, 6000)),
    seven_points: _two_grids((352, 352, 352)),
}
