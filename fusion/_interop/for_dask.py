"""Dask arrays: a formula becomes one task for each block."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion._interop.formula import Declined, Formula, JitOptions, check_dtypes, jitted
from fusion._run.devices import default_name
from fusion.core.libraries import is_dask, module
from fusion.core.trees import Spec


@dataclass(frozen=True)
class BlockTask:
    """It holds the numbers that the function read when it was called, and none of the user's code."""

    formula: Formula
    options: JitOptions

    def __call__(self, *blocks: Any) -> Any:
        results = jitted(self.formula, self.options)(*blocks)
        return results if len(results) > 1 else results[0]


class Mapping(NamedTuple):
    """The outputs that have the same chunks, which one task computes together."""

    task: BlockTask
    arrays: list[Any]
    outputs: list[int]
    templates: list[Any]  # what Dask itself makes of those outputs

    def first_blocks(self) -> list[Spec]:
        lengths = [chunks[0] for chunks in self.templates[0].chunks]
        return [Spec(tuple(map(min, x.shape, lengths[len(lengths) - x.ndim :])), x.dtype) for x in self.arrays]

    def build(self, name: str) -> list[Any]:
        chunks = self.templates[0].chunks
        axes = tuple(range(len(chunks)))
        operands = [each for x in self.arrays for each in (_in_chunks(x, chunks), axes[len(axes) - x.ndim :])]
        token = module("dask.base").tokenize(self.task, *operands)
        together = _blockwise(self.task, axes, operands, self.templates[0], f"{name}-{token}")
        if len(self.outputs) == 1:
            return [together]
        return [
            _blockwise(operator.getitem, axes, [together, axes, n, None], template, f"result-{n}-{token}")
            for n, template in enumerate(self.templates)
        ]


def _blockwise(task: Any, axes: tuple[int, ...], operands: list[Any], template: Any, name: str) -> Any:
    meta = np.empty((0,) * len(axes), template.dtype)
    return module("dask.array").blockwise(task, axes, *operands, name=name, dtype=template.dtype, meta=meta)


def _in_chunks(array: Any, chunks: tuple[tuple[int, ...], ...]) -> Any:
    pairs = zip(array.shape, chunks[len(chunks) - array.ndim :], strict=True)
    wanted = tuple(lengths if extent == sum(lengths) else (1,) for extent, lengths in pairs)
    return array.rechunk(wanted) if is_dask(array) else module("dask.array").from_array(array, wanted)


def _for_workers(device: str | None) -> str | None:
    """The default of this thread would not reach them."""
    return device or (None if default_name() == "auto" else default_name())


def mappings(
    formula: Formula, arrays: Sequence[Any], options: JitOptions, imitation: Callable[[Any], Any]
) -> tuple[list[Any], list[Mapping]]:
    """Every value as Dask alone would have it, which computes nothing, and the mappings that replace the outputs."""
    for array in filter(is_dask, arrays):
        if type(array._meta) is not np.ndarray:
            raise Declined(f"each block is a {type(array._meta).__name__}")
        if any(map(math.isnan, array.shape)):
            raise Declined("the sizes of the blocks are unknown")
    values = formula.values(arrays)
    check_dtypes(formula, [value.dtype for value in values], arrays, "Dask", imitation)
    by_chunks: dict[Any, list[int]] = {}
    for position in formula.outputs:
        if is_dask(values[position]):
            by_chunks.setdefault(values[position].chunks, []).append(position)
    found = []
    for outputs in by_chunks.values():
        part, inputs = formula.part(outputs)
        task = BlockTask(part, options._replace(device=_for_workers(options.device)))
        found.append(Mapping(task, [arrays[n] for n in inputs], outputs, [values[n] for n in outputs]))
    return values, found


def _on_blocks(function: Any, names: tuple[str, ...], options: dict[str, Any], *blocks: Any) -> Any:
    return function(**dict(zip(names, blocks, strict=True)), **options)


def apply_operator(function: Any, on_plain: Any, operands: dict[str, Any], options: dict[str, Any], whole: Any) -> Any:
    """One of our operators, lazily. A block must hold all of the axes in `whole`; None is all of every operand."""
    dask_array = module("dask.array")
    arrays = [dask_array.asarray(each) for each in operands.values()]
    task = functools.partial(_on_blocks, function, tuple(operands), options | {"device": _for_workers(None)})
    shapes = [(1,) * x.ndim if whole == () else x.shape for x in arrays]
    specs = {name: Spec(shape, x.dtype) for name, shape, x in zip(operands, shapes, arrays, strict=True)}
    # An imitation takes note of the kernels, and the operator itself has no use for a Spec.
    spec = function._examine((), specs | options, None)[1] if on_plain is function else on_plain(**specs, **options)
    name = f"{function.__name__}-{module('dask.base').tokenize(task, *arrays)}"
    if whole is None or (whole and spec.shape != shapes[0]):
        delayed = module("dask").delayed(task, name=name, pure=True)(*arrays)
        return dask_array.from_delayed(delayed, spec.shape, spec.dtype)
    if whole:
        arrays[0] = arrays[0].rechunk(dict.fromkeys(whole, -1))
        arrays[1:] = [_in_chunks(x, arrays[0].chunks) for x in arrays[1:]]
    axes = tuple(range(len(spec.shape)))
    pairs = [each for x in arrays for each in (x, axes[len(axes) - x.ndim :])]
    meta = np.empty((0,) * len(axes), spec.dtype)
    if any(isinstance(x._meta, np.ma.MaskedArray) for x in arrays):
        meta = np.ma.asarray(meta)
    return dask_array.blockwise(task, axes, *pairs, name=name, dtype=spec.dtype, meta=meta)
