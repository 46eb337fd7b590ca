"""Loops as people write them. Each gives what it gives undecorated, and is machine code, whole."""

import cmath
import collections
import math

import numpy as np

STYLES = {}

MASK, NEIGHBOURS = (1 << 64) - 1, ((-1, 0), (1, 0), (0, -1), (0, 1))
Point = collections.namedtuple("Point", "x y")


def style(make):
    """`make` gives the arguments from a random generator."""
    return lambda function: STYLES.setdefault(function.__name__, (function, make))[0]


def square(rng, n=24):
    return (rng.random((n, n)) + n * np.eye(n),)


def series(rng):
    return (100 + rng.normal(size=400).cumsum(),)


def words(rng):
    return rng.integers(97, 101, 40, np.uint8), rng.integers(97, 101, 50, np.uint8)


@style(lambda rng: ([rng.random(3)], [0]))
def trajectory(states, times):
    while times[-1] < 2:
        y = states[-1]
        slope = np.array([y[1] - y[0], -y[0] * y[2], states[-1][0]])
        states.append(y + 0.01 * slope)
        times.append(times[-1] + 0.01 + abs(states[-1][2] - y[2]) / 100)


@style(lambda rng: (rng.random((20, 37)), 5))
def periodic_neighbours(u, steps):
    (n, m), v = u.shape, np.empty_like(u)
    for step in range(steps):
        for i in range(n):
            for j in range(m):
                v[i, j] = (
                    u[(i + 1) % n, (j - 1) % m] + u[i - 1, j - 2] / 2 - u[i, min(j + 1, m - 1)] * u[i, (j + 3) % m]
                )
        u, v = (v, u) if step < 3 else (v, v)
    return u


@style(words)
def edit_distance(a, b):
    previous = np.arange(len(b) + 1)
    for i, x in enumerate(a, 1):
        current = np.empty_like(previous)
        current[0] = i
        for j, y in enumerate(b, 1):
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (x != y))
        previous = current
    return previous[-1]


@style(words)
def common_subsequence_in_lists(a, b):
    above = [0] * (len(b) + 1)
    for x in a:
        diagonal = 0
        for j in range(len(b)):
            diagonal, above[j + 1] = above[j + 1], diagonal + 1 if x == b[j] else max(above[j], above[j + 1])
    return above


@style(square)
def shortest_paths(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                if d[i][k] + d[k][j] < d[i][j]:
                    d[i][j] = d[i][k] + d[k][j]


@style(square)
def pivoted_factors(a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            a[[k, p]] = a[[p, k]]
            order[[k, p]] = order[[p, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


@style(square)
def gram_schmidt(a):
    q, r = np.zeros_like(a), np.zeros_like(a)
    for k in range(a.shape[1]):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@style(lambda rng: (rng.random(200) / 200,))
def durbin(r):
    y = np.empty_like(r)
    alpha, beta, y[0] = -r[0], 1.0, -r[0]
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@style(lambda rng: (np.log(rng.random((6, 6))), np.log(rng.random((6, 9))), rng.integers(9, size=300)))
def viterbi(transition, emission, seen):
    score, back = emission[:, seen[0]].copy(), np.zeros((len(seen), len(transition)), np.int32)
    for t in range(1, len(seen)):
        options = score[:, None] + transition
        back[t] = np.argmax(options, axis=0)
        score = options.max(axis=0) + emission[:, seen[t]]
    return back, score


@style(lambda rng: (rng.random((300, 5)), rng.random((7, 5))))
def nearest_centres(points, centres):
    labels, sums = np.empty(len(points), int), np.zeros_like(centres)
    for i, point in enumerate(points):
        best, where = np.inf, -1
        for c in range(len(centres)):
            distance = ((point - centres[c]) ** 2).sum()
            if distance < best:
                best, where = distance, c
        labels[i] = where
        sums[where] += point
    return labels, sums


@style(lambda rng: (5000,))
def primes(limit):
    is_prime, found = np.ones(limit, bool), []
    for n in range(2, limit):
        if is_prime[n]:
            found.append(n)
            is_prime[n * n :: n] = False
    return found


@style(lambda rng: (3000,))
def longest_collatz(limit):
    best = None
    for start in range(1, limit):
        n, steps = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        if best is None or steps > best[1]:
            best = start, steps
    return best


@style(lambda rng: (2**63 + 11, 3000))
def split_mix(state, count):
    out = np.empty(count)
    for i in range(count):
        state = (state + 0x9E3779B97F4A7C15) & MASK
        z = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        out[i] = ((z ^ (z >> 31)) >> 11) / 2**53
    return out, state


@style(lambda rng: (rng.integers(256, size=900, dtype=np.uint8),))
def checksum(data, polynomial=0xEDB88320):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ (polynomial & -(crc & 1))
    return ~crc & 0xFFFFFFFF


@style(lambda rng: (rng.bytes(900),))
def hash_of_bytes(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = ((value ^ byte) * 0x100000001B3) % 2**64
    return value


@style(lambda rng: ("kitten sitting " * 9, "sitting kitten " * 8))
def edit_distance_of_strings(a, b):
    cost = np.zeros((len(a) + 1, len(b) + 1), int)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost[i, j] = min(cost[i - 1, j] + 1, cost[i, j - 1] + 1, cost[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return cost


@style(lambda rng: (np.arange(2, 400), 1_000_000_007))
def modular_powers(bases, modulus):
    total = 0
    for base in bases:
        total = (total + pow(int(base), 65537, modulus) + math.gcd(int(base), 360)) % modulus
    return total


@style(lambda rng: (rng.integers(256, size=(30, 40)).astype(np.float32),))
def dither(image):
    height, width = image.shape
    out = np.zeros(image.shape, np.uint8)
    for y in range(height):
        for x in range(width):
            out[y, x] = new = 255 if image[y, x] > 127 else 0
            error = image[y, x] - new
            for dy, dx, share in [(0, 1, 7), (1, -1, 3), (1, 0, 5), (1, 1, 1)]:
                if 0 <= y + dy < height and 0 <= x + dx < width:
                    image[y + dy, x + dx] += error * share / 16
    return out


@style(lambda rng: (rng.random((30, 30)) < 0.6,))
def flood_fill(free):
    labels, stack, count = np.zeros(free.shape, np.int32), np.empty((free.size, 2), np.intp), 0
    for start, column in np.ndindex(free.shape):
        if not free[start, column] or labels[start, column]:
            continue
        count += 1
        stack[0], labels[start, column], top = (start, column), count, 1
        while top:
            top -= 1
            y, x = stack[top]
            for dy, dx in NEIGHBOURS:
                v, u = y + dy, x + dx
                if 0 <= v < free.shape[0] and 0 <= u < free.shape[1] and free[v, u] and not labels[v, u]:
                    labels[v, u], stack[top] = count, (v, u)
                    top += 1
    return labels, count


def _root(parent, node):
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@style(lambda rng: (rng.integers(300, size=(250, 2)),))
def components(edges):
    parent = np.arange(300)
    for first, second in edges:
        parent[_root(parent, first)] = _root(parent, second)
    return parent


@style(lambda rng: (rng.integers(2, size=(20, 25)),))
def life(board):
    rows, columns = board.shape
    new = np.zeros_like(board)
    for i in range(rows):
        for j in range(columns):
            near = sum(board[(i + a) % rows, (j + b) % columns] for a in (-1, 0, 1) for b in (-1, 0, 1)) - board[i, j]
            new[i, j] = near == 3 or (near == 2 and board[i, j] == 1)
    return new


@style(lambda rng: (rng.random((20, 25)), rng.random((5, 5))))
def windows(image, weights):
    out = np.zeros((16, 21, 2))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            patch = image[i : i + 5, j : j + 5]
            out[i, j] = np.sum(patch * weights), np.median(patch)
    return out


def _lorenz(state, sigma=10.0):
    x, y, z = state
    return np.array([sigma * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@style(lambda rng: (_lorenz, rng.random(3), 0.001, 500))
def runge_kutta(derivative, state, dt, steps):
    path = np.empty((steps, 3))
    for n in range(steps):
        k1 = derivative(state)
        k2 = derivative(state + dt / 2 * k1)
        k3 = derivative(state + dt / 2 * k2)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + derivative(state + dt * k3))
        path[n] = state
    return path


@style(lambda rng: (rng.random(3), 400))
def trajectory_in_a_list(state, steps):
    history = [state]
    for _ in range(steps):
        state = state + 0.001 * _lorenz(state)
        history.append(state.copy())
    return np.array(history)


@style(lambda rng: (rng.random((20, 3)), rng.random(20)))
def gravity(positions, masses):
    pulls = np.zeros_like(positions)
    for i in range(len(masses)):
        for j in range(len(masses)):
            if i != j:
                r = positions[j] - positions[i]
                pulls[i] += masses[j] * r / np.linalg.norm(r) ** 3
    return pulls


@style(series)
def bands(prices, width=20):
    scores = np.full(len(prices), np.nan)
    for t in range(width, len(prices)):
        window = prices[t - width : t]
        scores[t] = (prices[t] - np.mean(window)) / window.std() + np.ptp(window) + np.diff(window).min()
    return scores


@style(series)
def regimes(prices):
    state, entry, gains = "flat", None, []
    for t, price in enumerate(prices):
        if state == "flat" and price < prices[t - 1]:
            state, entry = "long", price
        elif state == "long" and price > entry:
            gains.append((t, round(price - entry, 2)))
            state = "flat"
    return state, gains


@style(series)
def differences(prices):
    return [after - before for before, after in zip(prices[:-1], prices[1:], strict=True) if after > before]  # noqa: RUF007


@style(series)
def sum_of_a_generator(prices):
    out = np.zeros(len(prices))
    for i in range(len(prices)):
        out[i] = sum(prices[k] * 0.5 ** (i - k) for k in range(max(0, i - 9), i + 1))
    return out


class Filter:
    def __init__(self):
        self.level, self.count, self.gain, self.history = 0.0, 0, 0.2, np.zeros(8)

    def update(self, value):
        self.level += self.gain * (value - self.level)
        self.history[self.count % 8] = self.level
        self.count += 1
        return self.level


@style(lambda rng: (Filter(), *series(rng)))
def filtered(smoother, values):
    out = np.empty_like(values)
    for i, value in enumerate(values):
        out[i] = smoother.update(value)
    return out, smoother.level, smoother.count, smoother.history


@style(lambda rng: (rng.random(300) * 9,))
def roots(targets, tolerance=1e-12):
    def error(x, target):
        return x * x - target

    found = np.empty_like(targets)
    for i, target in enumerate(targets):
        x = 1.0
        for _ in range(50):
            x -= error(x, target) / (2 * x)
            if abs(error(x, target)) < tolerance:
                break
        else:
            raise RuntimeError(f"no root of {target}")
        found[i] = x
    return found


@style(lambda rng: (np.sort(rng.random(40)), rng.random(40), rng.random(300)))
def interpolated(knots, values, places):
    out = np.empty_like(places)
    for i, place in enumerate(places):
        k = min(max(np.searchsorted(knots, place) - 1, 0), len(knots) - 2)
        share = np.clip((place - knots[k]) / (knots[k + 1] - knots[k]), 0, 1)
        out[i] = (1 - share) * values[k] + share * values[k + 1]
    return out


@style(lambda rng: (rng.random((300, 2)), Point(0.5, 0.25), {"radius": 0.4}))
def first_inside(points, centre, settings):
    for n, (x, y) in enumerate(points[::-1]):
        offset = Point(x - centre.x, y - centre.y)
        if math.hypot(offset.x, offset.y) < settings["radius"] / 9:
            return n, offset
    return None


@style(lambda rng: (rng.random((150, 6, 7)), rng.random(150)))
def along_one_axis(field, decay):
    for k in range(1, len(field)):
        field[k] += decay[k] * field[k - 1]
        field[k, :, 0] = np.cumsum(field[k, :, 1])


@style(lambda rng: (rng.random(60), 700))
def periodic_advection(u, steps):
    for _ in range(steps):
        u = u - 0.2 * (u - np.roll(u, 1))
    return u


@style(lambda rng: (rng.random((200, 6)), rng.integers(4, size=200)))
def group_means(rows, groups):
    out = np.zeros(len(rows))
    for i in range(len(rows)):
        row = rows[i]
        out[i] = row[row > 0.2].sum() + np.sort(row)[groups[i]]
    return out


@style(lambda rng: (rng, 0.7, 2000))
def random_walk(rng, pull, steps):
    x, path = 0.0, np.empty(steps)
    for t in range(steps):
        proposal = x + rng.normal(0, 0.5)
        if rng.random() < math.exp(pull * (x * x - proposal * proposal)):
            x = proposal
        path[t] = x + rng.uniform(-1, 1) + rng.integers(5)
    return path, rng.random()


@style(lambda rng: (np.linspace(-2, 1, 30), np.linspace(-1, 1, 20)))
def mandelbrot(xs, ys):
    counts = np.zeros((len(ys), len(xs)), int)
    for i, y in enumerate(ys):
        for j, x in enumerate(xs):
            c, z = complex(x, y), 0j
            while abs(z) <= 2 and counts[i, j] < 40:
                z = z * z + c
                counts[i, j] += 1
    return counts


def waves(rng):
    return (rng.normal(size=256).view(complex),)


@style(waves)
def butterflies(z):
    size = 2
    while size <= len(z):
        for start in range(0, len(z), size):
            turn, step = 1, cmath.exp(-2j * math.pi / size)
            for k in range(start, start + size // 2):
                z[k], z[k + size // 2] = z[k] + turn * z[k + size // 2], z[k] - turn * z[k + size // 2]
                turn *= step
        size *= 2
    return turn


@style(lambda rng: (rng.normal(size=256).view(complex).tolist(), 0.5 + 0.25j))
def newton_basins(starts, shift):
    roots = []
    for z in starts:
        for _ in range(30):
            z -= (z**3 - 1) / (3 * z**2)
        roots.append(((z + shift).conjugate(), cmath.phase(z + shift), z.real > 0, (2.0 - z) ** -2))
    return roots


@style(lambda rng: (rng.normal(size=(40, 24)).view(complex),))
def adaptive_filter(rows):
    weights, power = np.zeros(12, complex), 0
    for row in rows:
        error = row[0].imag - (weights.conj() * row).sum()
        weights += 0.01 * np.conj(error) * row
        power += abs(error) ** 2 + np.angle(error) * (1j * row[1].real).imag
    return weights, power, error


@style(lambda rng: (rng.random(3), 400))
def states_in_a_list(state, steps):
    history = []
    for step in range(steps):
        state = state + 0.001 * _lorenz(state)
        if step % 3:
            history.append(state)
    return history
