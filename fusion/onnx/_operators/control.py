"""Branches, loops and random draws. They run in Python, between the regions of their graphs."""

import itertools
from typing import Any

import numpy as np

from fusion._array.operands import as_array
from fusion.core.dtypes import FLOAT32
from fusion.onnx._operators.shapes import along
from fusion.onnx._registry import ElementType, Tensor, Trait, Values, operator

Axes = list[int] | None


@operator(Trait.APART | Trait.ANY_DTYPE)
def If(condition: Values, *, then_branch: Any, else_branch: Any) -> Any:
    return (then_branch if np.all(condition) else else_branch)()


def _stacked(items: list[Any], declared: Any, axis: int = 0) -> Any:
    if items:
        return np.stack([*map(as_array, items)], axis)
    shape = [each if type(each) is int else 0 for each in declared.shape or ()]
    return np.moveaxis(np.empty((0, *shape), declared.dtype), 0, axis)


@operator(Trait.APART | Trait.ANY_DTYPE)
def Loop(most: Values = None, condition: Values = None, *carried: Tensor, body: Any) -> Any:
    count, goes_on = len(carried), np.array(condition is None or np.all(condition))
    rounds = itertools.count() if most is None else range(np.ravel(most)[0])
    gathered: list[list[Any]] = [[] for _ in body.outputs[1 + count :]]
    for n in rounds:
        if (condition is not None or most is None) and not goes_on:
            break
        goes_on, *values = body(np.array(n), goes_on, *carried)
        carried = tuple(values[:count])
        for items, value in zip(gathered, values[count:], strict=True):
            items.append(value)
    return [*carried, *map(_stacked, gathered, body.outputs[1 + count :])]


@operator(Trait.APART | Trait.ANY_DTYPE, since=9)
def Scan(
    *values: Tensor,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Axes = None,
    scan_input_directions: Axes = None,
    scan_output_axes: Axes = None,
    scan_output_directions: Axes = None,
) -> Any:
    count = len(values) - num_scan_inputs
    carried, declared = list(values[:count]), body.outputs[count:]
    inputs = zip(
        values[count:], *(x or itertools.repeat(0) for x in (scan_input_axes, scan_input_directions)), strict=False
    )
    sequences = [np.moveaxis(each, axis, 0)[:: -1 if backwards else 1] for each, axis, backwards in inputs]
    if len({len(each) for each in sequences}) > 1:
        raise ValueError(f"its inputs have the lengths {[len(each) for each in sequences]}")
    rounds = []
    for n in range(len(sequences[0])):
        outcome = body(*carried, *(along(each, 0, n) for each in sequences))
        carried = outcome[:count]
        rounds.append(outcome[count:])
    outputs = zip(
        declared, *(x or itertools.repeat(0) for x in (scan_output_axes, scan_output_directions)), strict=False
    )
    return carried + [
        _stacked([each[n] for each in rounds][:: -1 if backwards else 1], output, axis)
        for n, (output, axis, backwards) in enumerate(outputs)
    ]


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else np.float64(seed).view(np.uint64).item())


@operator(Trait.APART)
def RandomNormal(
    *, shape: list[int], dtype: ElementType = FLOAT32, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Any:
    return _generator(seed).normal(mean, scale, shape).astype(dtype)


@operator(Trait.APART)
def RandomUniform(
    *, shape: list[int], dtype: ElementType = FLOAT32, low: float = 0, high: float = 1, seed: float | None = None
) -> Any:
    values = _generator(seed).uniform(low, high, shape).astype(dtype)
    return np.minimum(values, np.nextafter(dtype.type(high), dtype.type(low)))  # which rounding may have reached


@operator(Trait.APART | Trait.ANY_DTYPE)
def RandomNormalLike(
    x: Tensor, *, dtype: ElementType = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Any:
    return RandomNormal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@operator(Trait.APART | Trait.ANY_DTYPE)
def RandomUniformLike(
    x: Tensor, *, dtype: ElementType = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Any:
    return RandomUniform(shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)
