"""`fusion run`: runs a model once on given or made-up inputs, and reports."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusion.core.dtypes import FLOAT32, HostArray
from fusion.onnx._session import InferenceSession, NodeArg

_OPEN_EXTENT = 32  # but for a first axis, which is mostly a batch
_MOST_RUNS, _MOST_SECONDS = 100, 1


def _made_up(wanted: NodeArg, sizes: dict[str, int]) -> HostArray:
    """Floats are random. Integers are 1, which suits a token, a mask and a count."""
    shape = [
        each
        if isinstance(each, int)
        else sizes.setdefault(each or f"{wanted.name}[{axis}]", _OPEN_EXTENT if axis else 1)
        for axis, each in enumerate(wanted.shape or ())
    ]
    dtype = wanted.dtype or FLOAT32
    return np.random.default_rng(0).random(shape).astype(dtype) if dtype.kind not in "biu" else np.ones(shape, dtype)


def _read(files: Sequence[str], inputs: list[NodeArg]) -> dict[str, HostArray]:
    pairs = [each.split("=", 1) if "=" in each and not Path(each).exists() else ["", each] for each in files]
    unnamed = (each.name for each in inputs if each.name not in dict(pairs))
    feeds = {}
    for name, file in pairs:
        if not (name := name or next(unnamed, "")):
            raise ValueError(f"there are {len(files)} files, but the model has {len(inputs)} inputs")
        try:
            with Path(file).open("rb") as stream:
                feeds[name] = np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{file} is not an array that numpy.save wrote: {error}") from None
    return feeds


def _sizes(options: Sequence[str], inputs: list[NodeArg], feeds: dict[str, HostArray]) -> dict[str, int]:
    names = {each: None for wanted in inputs for each in wanted.shape or () if isinstance(each, str)}
    sizes = {}
    for name, _, number in (each.rpartition("=") for each in options):
        if name not in names or not number.isdecimal():
            raise ValueError(f"--size takes NAME=N; the model's open extents are {', '.join(names) or 'none'}")
        sizes[name] = int(number)
    for wanted in (each for each in inputs if each.name in feeds):
        extents = zip(wanted.shape or (), feeds[wanted.name].shape, strict=False)
        sizes |= {name: extent for name, extent in extents if isinstance(name, str)}
    return sizes


def run_model(path: str, files: Sequence[str], size_options: Sequence[str], device: str | None) -> None:
    start = time.perf_counter()
    session = InferenceSession(path, device)
    loading, inputs = time.perf_counter() - start, session.get_inputs()
    given = _read(files, inputs)
    sizes = _sizes(size_options, inputs, given)
    feeds = {each.name: _made_up(each, sizes) for each in inputs if each.name not in given} | given
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times[1:]) < _MOST_SECONDS):
        start = time.perf_counter()
        outputs = session.run(None, feeds)
        times.append(time.perf_counter() - start)
    for name, value in feeds.items():
        print(f"input   {name}: {value.dtype} {value.shape}{', made up' * (name not in given)}")
    for wanted, value in zip(session.get_outputs(), outputs, strict=True):
        print(f"output  {wanted.name}: {value.dtype} {value.shape}")
    first = f"loading {loading:.2f} s, the first run {times[0]:.2f} s"
    print(f"time    {min(times) * 1e3:.3f} ms on {session.device}; {first}")
    print(session.explain(feeds))
