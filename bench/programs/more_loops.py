"""Loops of other kinds than those of `loops.py`. Numba compiles each of these unchanged, and is the peer."""

import math

import numpy as np

NUMBA = True


def cholesky(a):
    n = a.shape[0]
    lower = np.zeros_like(a)
    for i in range(n):
        for j in range(i + 1):
            s = a[i, j]
            for k in range(j):
                s -= lower[i, k] * lower[j, k]
            if i == j:
                if s <= 0:
                    raise ValueError("the matrix is not positive definite")
                lower[i, j] = math.sqrt(s)
            else:
                lower[i, j] = s / lower[j, j]
    return lower


def soil_moisture(rain, evaporation, capacity):
    days, rows, columns = rain.shape
    stored, runoff = np.empty_like(rain), np.zeros((rows, columns))
    for y in range(rows):
        for x in range(columns):
            water = 0.5 * capacity[y, x]
            for day in range(days):
                water += rain[day, y, x] - evaporation[day] * water / capacity[y, x]
                if water > capacity[y, x]:
                    runoff[y, x] += water - capacity[y, x]
                    water = capacity[y, x]
                stored[day, y, x] = water
    return stored, runoff


def gauss_seidel(phi, source, omega, sweeps):
    ny, nx = phi.shape
    residual = 0.0
    for _ in range(sweeps):
        residual = 0.0
        for j in range(1, ny - 1):
            for i in range(1, nx - 1):
                around = phi[j - 1, i] + phi[j + 1, i] + phi[j, i - 1] + phi[j, i + 1]
                change = 0.25 * (around - source[j, i]) - phi[j, i]
                phi[j, i] += omega * change
                residual += change**2
    return math.sqrt(residual)


def packet_checksums(packets):
    table = np.zeros(256, np.uint16)
    for byte in range(256):
        crc = byte
        for _ in range(8):
            crc = (crc >> 1) ^ 0xA001 if crc & 1 else crc >> 1
        table[byte] = crc
    crcs, parities = np.empty(len(packets), np.uint16), np.zeros(len(packets), np.uint8)
    for number, packet in enumerate(packets):
        state = np.uint16(0xFFFF)
        for value in packet:
            state = (state >> 8) ^ table[(state ^ value) & 0xFF]
            parities[number] ^= value
        crcs[number] = state
    return crcs, parities


def kalman_filter(measurements, transition, observation, process_noise, sensor_noise):
    n = len(transition)
    state, covariance = np.zeros(n), np.eye(n)
    track = np.empty((len(measurements), n))
    for t in range(len(measurements)):
        state = transition @ state
        covariance = transition @ covariance @ transition.T + process_noise
        for sensor in range(len(observation)):
            h = observation[sensor]
            spread = covariance @ h
            gain = spread / (h @ spread + sensor_noise)
            state = state + gain * (measurements[t, sensor] - h @ state)
            covariance = covariance - np.outer(gain, spread)
        track[t] = state
    return track


def shell_sort_and_rank(values, queries):
    n = len(values)
    gap = n // 2
    while gap > 0:
        for i in range(gap, n):
            held, j = values[i], i
            while j >= gap and values[j - gap] > held:
                values[j] = values[j - gap]
                j -= gap
            values[j] = held
        gap = 1 if gap == 2 else int(gap / 2.2)
    ranks = np.empty(len(queries), np.int64)
    for q, query in enumerate(queries):
        low, high = 0, n
        while low < high:
            middle = (low + high) // 2
            if values[middle] < query:
                low = middle + 1
            else:
                high = middle
        ranks[q] = low
    return ranks


def page_rank(indptr, indices, weights, rounds):
    n = len(indptr) - 1
    rank = np.full(n, 1 / n)
    for _ in range(rounds):
        updated = np.empty(n)
        for row in range(n):
            total = 0.0
            for entry in range(indptr[row], indptr[row + 1]):
                total += weights[entry] * rank[indices[entry]]
            updated[row] = 0.15 / n + 0.85 * total
        rank = updated / updated.sum()
    return rank


def binned_means(xs, ys, values, bins, extent):
    counts, sums = np.zeros((bins, bins), np.int64), np.zeros((bins, bins))
    scale = bins / (2 * extent)
    outside = 0
    for x, y, value in zip(xs, ys, values):  # noqa: B905, since Numba's zip takes no keyword
        if np.isnan(value):
            continue
        i, j = math.floor((x + extent) * scale), math.floor((y + extent) * scale)
        if 0 <= i < bins and 0 <= j < bins:
            counts[i, j] += 1
            sums[i, j] += value
        else:
            outside += 1
    return sums / np.maximum(counts, 1), counts, outside


def knapsack(weights, values, capacity):
    n = len(weights)
    best = np.zeros((n + 1, capacity + 1), np.int64)
    for item in range(1, n + 1):
        weight, value = weights[item - 1], values[item - 1]
        for room in range(capacity + 1):
            if weight <= room:
                best[item, room] = max(best[item - 1, room], best[item - 1, room - weight] + value)
            else:
                best[item, room] = best[item - 1, room]
    taken = np.zeros(n, np.bool_)
    left = capacity
    for item in range(n, 0, -1):
        if best[item, left] != best[item - 1, left]:
            taken[item - 1] = True
            left -= weights[item - 1]
    return best[n, capacity], taken


def nearest_image(distance, box):
    return distance - box * round(distance / box)


def lennard_jones(r2):
    inverse6 = 1 / r2**3
    return 4 * inverse6 * (inverse6 - 1), 24 * inverse6 * (2 * inverse6 - 1) / r2


def pair_forces(positions, box):
    forces = np.zeros_like(positions)
    energy = 0.0
    for i in range(len(positions) - 1):
        for j in range(i + 1, len(positions)):
            dx = nearest_image(positions[i, 0] - positions[j, 0], box)
            dy = nearest_image(positions[i, 1] - positions[j, 1], box)
            r2 = dx * dx + dy * dy
            if r2 < 2.5**2:
                potential, strength = lennard_jones(r2)
                energy += potential
                forces[i, 0] += strength * dx
                forces[i, 1] += strength * dy
                forces[j, 0] -= strength * dx
                forces[j, 1] -= strength * dy
    return forces, energy


def molecular_dynamics(positions, velocities, box, dt, steps):
    energies = np.empty(steps)
    forces, _ = pair_forces(positions, box)
    for step in range(steps):
        velocities += 0.5 * dt * forces
        positions += dt * velocities
        forces, potential = pair_forces(positions, box)
        velocities += 0.5 * dt * forces
        energies[step] = potential + 0.5 * np.sum(velocities**2)
    return energies


def weather(rng):
    return rng.exponential(3, (120, 48, 48)), rng.uniform(2, 5, 120), rng.uniform(50, 150, (48, 48))


def tracking(rng):
    measurements = rng.normal(size=(5000, 2)).cumsum(axis=0)
    return measurements, np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.01 * np.eye(4), 0.5


def links(rng, pages=5000):
    indptr = np.r_[0, rng.integers(0, 20, pages).cumsum()].astype(np.int32)
    indices = rng.integers(0, pages, indptr[-1], np.int32)
    return indptr, indices, 1 / np.bincount(indices)[indices], 12


def readings(rng, n=200_000):
    return *rng.normal(size=(2, n)), np.where(rng.random(n) < 0.02, np.nan, rng.random(n)), 64, 3.0


def lattice(rng, side=10):
    positions = 1.2 * np.indices((side, side)).reshape(2, -1).T.copy()
    return positions, rng.normal(size=positions.shape), 1.2 * side, 0.004, 30


PROGRAMS = {
    cholesky: lambda rng: (np.cov(rng.normal(size=(160, 400))),),
    soil_moisture: weather,
    gauss_seidel: lambda rng: (np.zeros((80, 100)), rng.normal(size=(80, 100)), 1.7, 25),
    packet_checksums: lambda rng: (rng.integers(0, 256, (1000, 256), np.uint8),),
    kalman_filter: tracking,
    shell_sort_and_rank: lambda rng: (rng.random(20_000), rng.random(20_000)),
    page_rank: links,
    binned_means: readings,
    knapsack: lambda rng: (rng.integers(5, 100, 150), rng.integers(1, 500, 150), 2500),
    molecular_dynamics: lattice,
}
