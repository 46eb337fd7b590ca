"""Dask arrays: the elementwise work of a region becomes one task for each block."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusion._interop import meanings
from fusion._interop.formula import Formula, JitOptions, jitted
from fusion._interop.labelled import Held, Labelled, Sample, sample_for
from fusion._run.devices import default_name
from fusion.core.libraries import is_dask, module
from fusion.core.trees import Spec

NAME = "Dask"
UNARY = BINARY = OPENING = COMPARING = LABELLING = 0  # a task pays by its operations alone
VALUES, VALUES_METHOD, ALONG_AXES = (), None, ()
METHODS = meanings.OF_ALL
FUNCTIONS = {"where": meanings.choose, "clip": meanings.clip, "round": meanings.round}


def dtype_of(value: Any) -> Any:
    return value.dtype


def dims_of(value: Any) -> tuple[int, ...]:
    """Counted from the end, so that to match them is to broadcast as NumPy does."""
    return tuple(range(-value.ndim, 0))


def form_of(value: Any) -> tuple[Any, ...]:
    return value.dtype, value.ndim


def data_of(value: Any) -> Any:
    return value


def sample_of(value: Any, form: tuple[Any, ...]) -> Sample:
    return sample_for(form, lambda: module("dask.array").ones((1,) * value.ndim, dtype=value.dtype))


def copied(sample: Any) -> Any:
    return sample


def owners_of(held: Held) -> dict[Any, Held]:
    return {}


def keys_of(sample: Any) -> tuple[Any, ...]:
    return ()


def labelled(sample: Sample, data: Any) -> Any:
    return data


def placed(name: str, operands: list[Labelled], options: dict[str, Any]) -> list[Labelled]:
    return operands


def takes(name: str, ndim: int, dims: tuple[Any, ...]) -> bool:
    return True


def check(name: str, operands: list[Any], size: Any, holds: Callable[..., bool]) -> None:
    """Its rules are NumPy's, but for dtypes that the samples show."""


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
    chunks: tuple[tuple[int, ...], ...]

    def first_blocks(self) -> list[Spec]:
        lengths = [chunks[0] for chunks in self.chunks]
        return [Spec(tuple(map(min, x.shape, lengths[len(lengths) - x.ndim :])), x.dtype) for x in self.arrays]

    def build(self, dtypes: dict[int, Any]) -> list[Any]:
        axes = tuple(range(len(self.chunks)))
        operands = [each for x in self.arrays for each in (_in_chunks(x, self.chunks), axes[len(axes) - x.ndim :])]
        token = module("dask.base").tokenize(self.task, *operands)
        together = _blockwise(self.task, axes, operands, dtypes[self.outputs[0]], f"fused-{token}")
        if len(self.outputs) == 1:
            return [together]
        return [
            _blockwise(operator.getitem, axes, [together, axes, n, None], dtypes[position], f"result-{n}-{token}")
            for n, position in enumerate(self.outputs)
        ]


def _blockwise(task: Any, axes: tuple[int, ...], operands: list[Any], dtype: Any, name: str) -> Any:
    meta = np.empty((0,) * len(axes), dtype)
    return module("dask.array").blockwise(task, axes, *operands, name=name, dtype=dtype, meta=meta)


def _in_chunks(array: Any, chunks: tuple[tuple[int, ...], ...]) -> Any:
    pairs = zip(array.shape, chunks[len(chunks) - array.ndim :], strict=True)
    wanted = tuple(lengths if extent == sum(lengths) else (1,) for extent, lengths in pairs)
    return array.rechunk(wanted) if is_dask(array) else module("dask.array").from_array(array, wanted)


def _for_workers(device: str | None) -> str | None:
    """The default of this thread would not reach them."""
    return device or (None if default_name() == "auto" else default_name())


def _chunks_together(arrays: list[Any]) -> tuple[tuple[int, ...], ...]:
    """Those that Dask gives an elementwise function of these arrays."""
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    lazy = list(filter(is_dask, arrays))
    if all(each.shape == shape and each.chunks == lazy[0].chunks for each in lazy):
        return lazy[0].chunks  # type: ignore[no-any-return]
    found = module("dask.array.core").unify_chunks(*(x for each in lazy for x in (each, dims_of(each))), warn=False)[0]
    lengths = ((found.get(axis, ()), extent) for axis, extent in enumerate(shape, -len(shape)))
    return tuple(chunks if chunks and sum(chunks) == extent else (extent,) for chunks, extent in lengths)


def mappings(formula: Formula, arrays: Sequence[Any], options: JitOptions) -> list[Mapping]:
    by_chunks: dict[Any, list[int]] = {}
    for position in formula.outputs:
        by_chunks.setdefault(_chunks_together([arrays[n] for n in formula.part([position])[1]]), []).append(position)
    found = []
    for chunks, outputs in by_chunks.items():
        part, inputs = formula.part(outputs)
        task = BlockTask(part, options._replace(device=_for_workers(options.device)))
        found.append(Mapping(task, [arrays[n] for n in inputs], outputs, chunks))
    return found


def mapped(formula: Formula, arrays: Sequence[Any], options: JitOptions, dtypes: Sequence[Any]) -> list[Any]:
    """The outputs of a formula as Dask arrays, which have these dtypes. Nothing is computed."""
    built: dict[int, Any] = {}
    for each in mappings(formula, arrays, options):
        built.update(zip(each.outputs, each.build(dict(zip(formula.outputs, dtypes, strict=True))), strict=True))
    return [built[position] for position in formula.outputs]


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
