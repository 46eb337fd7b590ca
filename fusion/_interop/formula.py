"""What a task does to its blocks, as a value that can be compared, pickled and sent to a worker."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusion._interop.labelled import split_keywords
from fusion._jit.function import Jitted
from fusion.core.trees import key_of


@dataclass(frozen=True, eq=False)
class Constant:
    """An operand that is no array. Unlike in a tuple, 1 differs from 1.0, and 0.0 from -0.0."""

    value: Any

    def __hash__(self) -> int:
        return hash(key_of(self.value))

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and key_of(other.value) == key_of(self.value)


class FormulaStep(NamedTuple):
    """A call. An integer operand is the position of an earlier value; the last operands go by `keywords`."""

    function: Any
    operands: tuple[int | Constant, ...]
    keywords: tuple[str, ...] = ()

    def apply(self, values: Sequence[Any]) -> Any:
        given = [each.value if isinstance(each, Constant) else values[each] for each in self.operands]
        args, kwargs = split_keywords(given, self.keywords)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Formula:
    """The values are numbered: first the `inputs`, then one for each step."""

    inputs: int
    steps: tuple[FormulaStep, ...]
    outputs: tuple[int, ...]

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        values = list(arrays)
        for step in self.steps:
            values.append(step.apply(values))
        return tuple(values[position] for position in self.outputs)

    def part(self, outputs: Sequence[int]) -> tuple["Formula", list[int]]:
        """The formula for these values alone, and the inputs that it takes."""
        needed = set(outputs)
        for position, step in reversed(list(enumerate(self.steps, self.inputs))):
            if position in needed:
                needed.update(each for each in step.operands if isinstance(each, int))
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        inputs = [position for position in renumbered if position < self.inputs]
        steps = tuple(
            step._replace(operands=tuple(renumbered[each] if isinstance(each, int) else each for each in step.operands))
            for position, step in enumerate(self.steps, self.inputs)
            if position in needed
        )
        return Formula(len(inputs), steps, tuple(renumbered[each] for each in outputs)), inputs


class JitOptions(NamedTuple):
    """Those of `jit`."""

    device: str | None
    fastmath: bool
    strict: bool


class _JittedFormula(Jitted[..., tuple[Any, ...]]):
    _is_operator = True  # pure by construction

    @property
    def _in_numpy(self) -> Any:
        return self._function


@functools.lru_cache(maxsize=256)
def jitted(formula: Formula, options: JitOptions) -> Jitted[..., tuple[Any, ...]]:
    return _JittedFormula(formula, *options)
