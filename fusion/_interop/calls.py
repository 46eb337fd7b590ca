"""A jitted call with another library's arrays among its arguments.

The function is probed for its formula, the library says on a sample what the results would look like, and the formula
runs fused on the bare data. If anything is in doubt, those arrays are left to their library.
"""

import dataclasses
from typing import Any

import numpy as np

from fusion._array.operands import is_foreign
from fusion._array.trace import Fallback
from fusion._interop import for_dask, for_pandas, for_xarray, operators
from fusion._interop.formula import Declined, JitOptions, Unwrapped, jitted
from fusion._interop.operators import imitation
from fusion._interop.probe import Probed, probe
from fusion._jit.explanation import Explanation
from fusion._jit.function import Jitted
from fusion._jit.purity import package_of
from fusion._jit.rehearsal import spec_of
from fusion._operator import own_operator
from fusion._ops.quantized import quantize
from fusion._run.devices import checked_name, default_name, use_device
from fusion.core.dtypes import SUPPORTED
from fusion.core.libraries import belongs_to, is_dask
from fusion.core.trees import leaves_of, map_tree

# Probing and the sample cost 0.5 to 1 ms. Chains of 3 and 5 float64 operations broke even between 2**16 and 2**19.
FEWEST_ELEMENTS = 1 << 18


class FusedCall:
    """Raises `Declined` if the call cannot be fused."""

    def __init__(self, name: str, probed: Probed, options: JitOptions) -> None:
        self.name = name
        self.probed = probed
        self.options = options
        self.arrays, self.wrappers = _unwrap(probed)
        if unfit := [each.dtype for each in self.arrays if each.dtype.newbyteorder("=") not in SUPPORTED]:
            raise Declined(f"there are no kernels for {unfit[0]} data")
        self.is_lazy = any(map(is_dask, self.arrays))
        if self.is_lazy:
            self.values, self.mappings = for_dask.mappings(probed.formula, self.arrays, options, imitation)

    def run(self) -> Any:
        formula = self.probed.formula
        if self.is_lazy:
            built = {n: x for each in self.mappings for n, x in zip(each.outputs, each.build(self.name), strict=True)}
            results = tuple(built.get(n, self.values[n]) for n in formula.outputs)
        else:
            results = jitted(formula, self.options)(*self.arrays)
        return self._outcome(results)

    def examine(self) -> tuple[Explanation, Any]:
        formula = self.probed.formula
        if self.is_lazy:
            parts = [jitted(m.task.formula, m.task.options).explain(*m.first_blocks()) for m in self.mappings]
            blocks = sum(each.templates[0].npartitions for each in self.mappings)
            explanation = Explanation(
                self.name,
                [kernel for part in parts for kernel in part.kernels],
                [fallback for part in parts for fallback in part.fallbacks],
                None,
                (f"Dask runs this as one task for each of {blocks:,} blocks; the sizes are those of the first",),
            )
            specs = [self.values[n] for n in formula.outputs]
        else:
            explanation, specs = jitted(formula, self.options)._examine(self.arrays, {}, self.options.device)
        outcome = self._outcome([np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in specs])
        return dataclasses.replace(explanation, name=self.name), map_tree(spec_of, outcome)

    def _outcome(self, results: Any) -> Any:
        formula, inputs, outcome, positions = self.probed
        values = dict(enumerate(inputs))
        values.update((n, wrap(x)) for n, wrap, x in zip(formula.outputs, self.wrappers, results, strict=True))
        return map_tree(lambda each: values[positions[id(each)]] if id(each) in positions else each, outcome)


def _unwrap(probed: Probed) -> Unwrapped:
    formula, inputs = probed.formula, probed.inputs
    foreign = list(filter(is_foreign, inputs))
    if all(map(is_dask, foreign)):
        return Unwrapped(inputs, [lambda each: each] * len(formula.outputs))
    for name, library in (("pandas", for_pandas), ("xarray", for_xarray)):
        if all(belongs_to(name, each) for each in foreign):
            return library.unwrap(formula, inputs, imitation)  # type: ignore[no-any-return]
    raise Declined("it is used together with another library's arrays")


def _is_lazy(value: Any) -> bool:
    return is_dask(value) or (belongs_to("xarray", value) and bool(value.chunks))


def _fused_call(function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> FusedCall | Fallback:
    """The call made ready, or the reason for leaving those arrays to their library."""
    foreign = list(filter(is_foreign, leaves_of((args, kwargs))))
    kind = "Dask array" if is_dask(foreign[0]) else f"{package_of(type(foreign[0]))} {type(foreign[0]).__name__}"
    for each in foreign:
        if not any(belongs_to(name, each) for name in ("pandas", "xarray", "dask.array")):
            return function._where(f"a {type(each).__name__} has its own meaning for NumPy's functions")
    options = JitOptions(None if device is None else checked_name(device), function._fastmath, function._strict)
    largest = max(getattr(each, "size", 0) for each in foreign)
    insists = options.strict or (options.device or default_name()) not in ("auto", "cpu")
    if not (insists or any(map(_is_lazy, foreign))) and largest < FEWEST_ELEMENTS:
        return function._where(f"the {kind} has fewer than {FEWEST_ELEMENTS:,} elements, so is quicker undecorated")
    probed = probe(function, args, kwargs, immutable=all(map(is_dask, foreign)))
    if isinstance(probed, Fallback):
        return dataclasses.replace(probed, reason=f"the {kind} is left to its own library: {probed.reason}")
    try:
        with np.errstate(all="ignore"):
            return FusedCall(getattr(function, "__name__", "function").strip("<>"), probed, options)
    except Exception as error:  # the library's own errors are raised again by the undecorated call
        return function._where(f"the {kind} is left to its own library: {error}")


def _is_own_operator(function: Any) -> bool:
    """Whether it is for us to keep labels and masks, since no library knows this operator."""
    return getattr(function, "_definition", None) is not None


class ForeignArrays:
    """Implements `Library`."""

    owns = staticmethod(is_foreign)

    def call(self, function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        if _is_own_operator(function):
            with use_device(device or default_name()):
                value = operators.call(function, args, {key: each for key, each in kwargs.items() if key != "to"})
                return value if kwargs.get("to") is None else own_operator(quantize)(value, kwargs["to"])
        fused = _fused_call(function, args, kwargs, device)
        return function._call_around(fused, args, kwargs, device) if isinstance(fused, Fallback) else fused.run()

    def examine(self, function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        if not _is_own_operator(function):
            fused = _fused_call(function, args, kwargs, device)
            if isinstance(fused, Fallback):
                return function._examine_around(fused, args, kwargs, device)
            return fused.examine()
        parts: list[Explanation] = []
        with use_device(device or default_name()):
            outcome = imitation(function, parts)(*args, **kwargs)
        kernels = [kernel for part in parts for kernel in part.kernels]
        fallbacks = [fallback for part in parts for fallback in part.fallbacks]
        return Explanation(function._name, kernels, fallbacks, None), map_tree(spec_of, outcome)
