"""More array work among effects: callbacks from a solver, generators, dictionaries, files, logging and dataclasses."""

import csv
import io
import logging
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage, optimize

logger = logging.getLogger(__name__)


def fit_peaks(x, y):
    history = []

    def loss_and_gradient(parameters):
        height, centre, width, floor = parameters
        z = (x - centre) / width
        bell = np.exp(-0.5 * z**2)
        residual = height * bell + floor - y
        loss = np.mean(residual**2)
        history.append(loss)
        slope = residual * height * bell * z / width
        return loss, 2 * np.array([np.mean(residual * bell), slope.mean(), np.mean(slope * z), residual.mean()])

    fit = optimize.minimize(loss_and_gradient, [1.0, 0.0, 1.0, 0.0], jac=True, method="L-BFGS-B", tol=1e-12)
    logger.debug("%d evaluations", len(history))
    return fit.x, float(min(history))


def sigma_clipped_stack(frames, flat):
    table = io.StringIO()
    writer = csv.writer(table)
    total, weight = np.zeros(flat.shape), np.zeros(flat.shape)
    for number, raw in enumerate(frames):
        frame = (raw.astype(np.float64) - 100) / flat
        frame -= np.median(frame[::8, ::8])
        noise = frame.std()
        if not np.isfinite(noise) or noise > 60:
            logger.info("frame %d is too noisy", number)
            continue
        good = np.abs(frame - ndimage.uniform_filter(frame, 3)) < 4 * noise
        total += np.where(good, frame, 0) / noise**2
        weight += good / noise**2
        writer.writerow([number, f"{noise:.2f}", int(np.count_nonzero(~good))])
    return total / np.maximum(weight, 1e-12), table.getvalue()


@dataclass
class Mixture:
    means: np.ndarray
    variances: np.ndarray
    shares: np.ndarray
    likelihoods: list = field(default_factory=list)

    def expect(self, x):
        logs = -0.5 * ((x[:, None] - self.means) ** 2 / self.variances + np.log(2 * np.pi * self.variances))
        logs += np.log(self.shares)
        top = logs.max(axis=1, keepdims=True)
        evidence = top + np.log(np.exp(logs - top).sum(axis=1, keepdims=True))
        self.likelihoods.append(float(evidence.mean()))
        return np.exp(logs - evidence)

    def maximise(self, x, belonging):
        counts = belonging.sum(axis=0)
        self.means = x @ belonging / counts
        self.variances = (belonging * (x[:, None] - self.means) ** 2).sum(axis=0) / counts + 1e-6
        self.shares = counts / len(x)

    @property
    def has_converged(self):
        return len(self.likelihoods) > 1 and self.likelihoods[-1] - self.likelihoods[-2] < 1e-7


def gaussian_mixture(x, components):
    means = np.quantile(x, np.linspace(0.1, 0.9, components))
    model = Mixture(means, np.full(components, x.var()), np.full(components, 1 / components))
    for _ in range(25):
        model.maximise(x, model.expect(x))
        if model.has_converged:
            break
    return model.means, model.variances, np.array(model.likelihoods)


def blocks(stream, samples):
    while data := stream.read(2 * samples):
        yield np.frombuffer(data, np.int16)


def compress_audio(recording, threshold):
    source, sink = io.BytesIO(recording.tobytes()), io.BytesIO()
    meters = {"peak": 0.0, "clipped": 0, "blocks": 0}
    for block in blocks(source, 16_384):
        x = block.astype(np.float32) / 32768
        level = 20 * np.log10(np.abs(x) + 1e-6)
        gain = np.where(level > threshold, (threshold - level) * 0.75, 0) + 14
        y = x * 10 ** (gain / 20)
        meters["peak"] = max(meters["peak"], float(np.abs(y).max()))
        meters["clipped"] += int((np.abs(y) > 1).sum())
        meters["blocks"] += 1
        sink.write(np.clip(y, -1, 1).tobytes())
    return np.frombuffer(sink.getvalue(), np.float32), np.float32(meters["peak"]), meters["blocks"]


def particle_filter(observations, count, seed):
    rng = np.random.default_rng(seed)
    state = {"x": rng.normal(0, 2, count), "weights": np.full(count, 1 / count)}
    estimates, resampled = [], []
    for t, seen in enumerate(observations):
        x = state["x"]
        x = 0.5 * x + 2.5 * x / (1 + x**2) + np.cos(1.2 * t) + rng.standard_normal(count)
        weights = state["weights"] * np.exp(-0.5 * (seen - x**2 / 5) ** 2)
        weights /= weights.sum()
        estimates.append(np.sum(weights * x))
        if 1 / np.sum(weights**2) < count / 2:
            chosen = np.searchsorted(np.cumsum(weights), (np.arange(count) + rng.random()) / count)
            x, weights = x[np.minimum(chosen, count - 1)], np.full(count, 1 / count)
            resampled.append(t)
        state.update(x=x, weights=weights)
    return np.array(estimates), len(resampled)


def noisy_peak(rng):
    x = np.linspace(-5, 5, 200_000)
    return x, 2 * np.exp(-0.5 * ((x - 0.4) / 0.8) ** 2) + 0.3 + rng.normal(0, 0.1, len(x))


def exposures(rng):
    frames = rng.normal(1000, rng.uniform(20, 70, (16, 1, 1)), (16, 512, 512))
    return frames.astype(np.uint16), rng.uniform(0.99, 1.01, (512, 512))


PROGRAMS = {
    fit_peaks: noisy_peak,
    sigma_clipped_stack: exposures,
    gaussian_mixture: lambda rng: (rng.normal(rng.choice([-4, -1, 2, 6], 50_000)), 4),
    compress_audio: lambda rng: (rng.normal(0, 5000, 3_000_000).astype(np.int16), -20.0),
    particle_filter: lambda rng: (rng.uniform(0, 3, 60), 30_000, 1),
}
