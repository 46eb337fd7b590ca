"""Programs rewritten for Numba: explicit loops with no temporaries, on all cores where that pays, with `fastmath`."""

import math

import numpy as np
from numba import njit, prange

from bench.programs.library import DIRECTIONS, SHARES

serial, parallel = njit(fastmath=True), njit(fastmath=True, parallel=True)


def upload(value):
    return value


wait = upload


@parallel
def conjugate_gradient(b, tolerance):
    rows, columns = b.shape
    x, r, q = np.zeros_like(b), b.copy(), np.empty_like(b)
    p = np.zeros((rows + 2, columns + 2))
    p[1:-1, 1:-1] = b
    residual = np.sum(r * r)
    while math.sqrt(residual) > tolerance:
        curvature = 0.0
        for i in prange(rows):
            for j in range(columns):
                q[i, j] = 4 * p[i + 1, j + 1] - p[i, j + 1] - p[i + 2, j + 1] - p[i + 1, j] - p[i + 1, j + 2]
                curvature += p[i + 1, j + 1] * q[i, j]
        step, following = residual / curvature, 0.0
        for i in prange(rows):
            for j in range(columns):
                x[i, j] += step * p[i + 1, j + 1]
                r[i, j] -= step * q[i, j]
                following += r[i, j] * r[i, j]
        ratio, residual = following / residual, following
        for i in prange(rows):
            for j in range(columns):
                p[i + 1, j + 1] = r[i, j] + ratio * p[i + 1, j + 1]
    return x


@parallel
def stateful_field(permittivity, steps):
    n = len(permittivity)
    e, hx, hy, energies = np.zeros((n, n)), np.zeros((n, n - 1)), np.zeros((n - 1, n)), np.empty(steps)
    for time in range(steps):
        for i in prange(n):
            for j in range(n - 1):
                hx[i, j] -= 0.5 * (e[i, j + 1] - e[i, j])
            if i < n - 1:
                for j in range(n):
                    hy[i, j] += 0.5 * (e[i + 1, j] - e[i, j])
        e[100, 100] += math.sin(0.1 * time)
        energy = 0.0
        for i in prange(n - 2):
            for j in range(n - 2):
                curl = hy[i + 1, j + 1] - hy[i, j + 1] - (hx[i + 1, j + 1] - hx[i + 1, j])
                e[i + 1, j + 1] += 0.5 / permittivity[i + 1, j + 1] * curl
                energy += permittivity[i + 1, j + 1] * e[i + 1, j + 1] ** 2
        energies[time] = energy
    return e, energies


@serial
def normal_cdf(x):
    return 0.5 * math.erfc(-x / math.sqrt(2))


@parallel
def implied_volatility(price, strike, years):
    volatility = np.empty_like(price)
    for i in prange(len(price)):
        root, moneyness = math.sqrt(years[i]), math.log(100 / strike[i])
        guess, excess = 0.3, 1.0
        while abs(excess) > 1e-9:
            spread = guess * root
            d = moneyness / spread + spread / 2
            excess = 100 * normal_cdf(d) - strike[i] * normal_cdf(d - spread) - price[i]
            guess -= excess / (100 * math.exp(-0.5 * d * d) / math.sqrt(2 * math.pi) * root)
        volatility[i] = guess
    return volatility


@serial
def train(hidden, output, images, labels):
    rate, one, two = np.float32(1e-3), np.float32(1), np.float32(2)
    losses = np.zeros(len(images) // 128, np.float32)
    for batch in range(len(losses)):
        x, y = images[128 * batch : 128 * (batch + 1)], labels[128 * batch : 128 * (batch + 1)]
        h = one - two / (np.exp(two * (x @ hidden)) + one)  # Numba's own tanh takes several times as long
        p = h @ output
        for i in range(len(p)):
            top, total = p[i].max(), np.float32(0)
            for j in range(p.shape[1]):
                p[i, j] = math.exp(p[i, j] - top)
                total += p[i, j]
            for j in range(p.shape[1]):
                p[i, j] /= total
            losses[batch] -= math.log(p[i, y[i]]) / len(p)
            p[i, y[i]] -= one
        back = p @ output.T * (one - h * h)
        output -= rate * (h.T @ p)
        hidden -= rate * (x.T @ back)
    return losses, hidden, output


@parallel
def julia(z, limit):
    counts = np.zeros(z.shape, np.int64)
    for row in prange(z.shape[0]):
        for column in range(z.shape[1]):
            point = z[row, column]
            for i in range(limit):
                if point.real**2 + point.imag**2 > 4:
                    break
                point = point * point + (0.285 + 0.01j)
                counts[row, column] = i
            z[row, column] = point
    return counts, z


@serial
def neighbours(x, cells):
    left = int(x) if x < cells else 0
    return left, (left + 1 if left + 1 < cells else 0), x - np.floor(x)


@parallel
def particles_in_cells(x, v, cells, steps):
    x, v = x.copy(), v.copy()
    for _ in range(steps):
        density = np.zeros(cells)
        for i in range(len(x)):
            left, right, share = neighbours(x[i], cells)
            density[left] += 1 - share
            density[right] += share
        field = np.cumsum(density * cells / len(x) - 1)
        for i in prange(len(x)):
            left, right, share = neighbours(x[i], cells)
            v[i] += 0.1 * (field[left] * (1 - share) + field[right] * share)
            moved = x[i] + 0.1 * v[i]
            x[i] = moved - cells * math.floor(moved / cells)
    return x, v


@parallel
def nearest(points, centres):
    labels = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        least, label = 1e300, 0
        for k in range(len(centres)):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[i, d] - centres[k, d]) ** 2
            if distance < least:
                least, label = distance, k
        labels[i] = label
    return labels


@serial
def means(points, labels, count):
    sums, members = np.zeros((count, points.shape[1])), np.zeros((count, 1))
    for i in range(len(points)):
        members[labels[i], 0] += 1
        for d in range(points.shape[1]):
            sums[labels[i], d] += points[i, d]
    return sums / members


def k_means(points, centres, rounds):
    for _ in range(rounds):
        labels = nearest(points, centres)
        moved = means(points, labels, len(centres))
        if np.allclose(moved, centres):
            break
        centres = moved
    return centres, labels


@parallel
def collide_and_stream(f, solid, following):
    rows, columns = solid.shape
    for y in prange(rows):
        for x in range(columns):
            density = down = across = 0.0
            for i in range(9):
                density += f[y, x, i]
                down += f[y, x, i] * DIRECTIONS[i, 0]
                across += f[y, x, i] * DIRECTIONS[i, 1]
            down, across = down / density, across / density
            to_rows = (y - 1 if y else rows - 1), np.int64(y), (y + 1 if y < rows - 1 else 0)
            to_columns = (x - 1 if x else columns - 1), x, (x + 1 if x < columns - 1 else 0)
            for i in range(9):
                along = 3 * (down * DIRECTIONS[i, 0] + across * DIRECTIONS[i, 1])
                rest = density * SHARES[i] * (1 + along + along**2 / 2 - 1.5 * (down**2 + across**2))
                relaxed = f[y, x, 8 - i] if solid[y, x] else f[y, x, i] + 1.2 * (rest - f[y, x, i])
                following[to_rows[i // 3], to_columns[i % 3], i] = relaxed


def lattice_flow(f, solid, steps):
    following = np.empty_like(f)
    for _ in range(steps):
        collide_and_stream(f, solid, following)
        f, following = following, f
    return f


@njit(inline="always")
def curvature(f, i, j, k):
    return 4 * f[i + 1, j + 1, k] - (f[i + 2, j + 1, k] + f[i, j + 1, k] + f[i + 1, j + 2, k] + f[i + 1, j, k])


@njit(inline="always")
def limited(flux, slope):
    return 0.0 if flux * slope > 0 else flux


@parallel
def limited_diffusion(field, rate):
    result = np.empty_like(rate)
    for row in prange(rate.shape[0]):
        for j in range(rate.shape[1]):
            for k in range(rate.shape[2]):
                i = np.int64(row)
                here, middle = field[i + 2, j + 2, k], curvature(field, i + 1, j + 1, k)
                east = limited(curvature(field, i + 2, j + 1, k) - middle, field[i + 3, j + 2, k] - here)
                west = limited(middle - curvature(field, i, j + 1, k), here - field[i + 1, j + 2, k])
                north = limited(curvature(field, i + 1, j + 2, k) - middle, field[i + 2, j + 3, k] - here)
                south = limited(middle - curvature(field, i + 1, j, k), here - field[i + 2, j + 1, k])
                result[i, j, k] = here - rate[i, j, k] * (east - west + north - south)
    return result
