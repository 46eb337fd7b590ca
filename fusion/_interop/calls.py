"""A call of an operator that NumPy lacks, with another library's arrays among its arguments."""

from typing import Any

from fusion._array.operands import is_foreign
from fusion._interop import operators
from fusion._jit.explanation import Explanation
from fusion._jit.function import Jitted
from fusion._jit.rehearsal import spec_of
from fusion._operator import own_operator
from fusion._ops.quantized import quantize
from fusion._run.devices import default_name, use_device
from fusion.core.trees import map_tree


class ForeignArrays:
    """Implements `Library`. It is for us to keep labels and masks, since no library knows these operators."""

    def serves(self, function: Jitted[..., Any], value: Any) -> bool:
        return getattr(function, "_definition", None) is not None and is_foreign(value)

    def call(self, function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        with use_device(device or default_name()):
            value = operators.call(function, args, {key: each for key, each in kwargs.items() if key != "to"})
            return value if kwargs.get("to") is None else own_operator(quantize)(value, kwargs["to"])

    def examine(self, function: Jitted[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        parts: list[Explanation] = []
        with use_device(device or default_name()):
            outcome = operators.imitation(function, parts)(*args, **kwargs)
        kernels = [kernel for part in parts for kernel in part.kernels]
        fallbacks = [fallback for part in parts for fallback in part.fallbacks]
        return Explanation(function._name, kernels, fallbacks, None), map_tree(spec_of, outcome)
