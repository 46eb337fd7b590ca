"""The data of a Dask array in a region. It has no memory, so work on it is kept as terms, and becomes Dask's tasks."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion._array.varying import peek
from fusion._interop import for_dask
from fusion._interop.formula import Constant, Formula, FormulaStep, JitOptions, jitted
from fusion._interop.labelled import Held
from fusion._jit.explanation import Explanation
from fusion._jit.tracer import Tracer

MOST_STEPS = 512


@dataclass(eq=False)
class Term:
    """An array that the region was given, or a function of terms and numbers. `dims` name its axes."""

    dtype: Any
    dims: tuple[Any, ...]
    given: Held | None = None
    function: Any = None
    operands: tuple[Any, ...] = ()
    keywords: tuple[str, ...] = ()
    number: int = 0  # greater than those of its operands

    @property
    def ndim(self) -> int:
        return len(self.dims)


def along(data: Any, own: tuple[Any, ...], dims: tuple[Any, ...]) -> Any:
    """Data whose axes are named `own`, laid out to broadcast against those named `dims`."""
    if own == dims[len(dims) - len(own) :]:
        return data
    data = data.transpose([own.index(each) for each in dims if each in own])
    return data[tuple(slice(None) if each in own else None for each in dims)]


def _beneath(outputs: list[Term]) -> list[Term]:
    found, stack = set(outputs), list(outputs)
    while stack:
        fresh = {each for each in stack.pop().operands if type(each) is Term} - found
        found |= fresh
        stack += fresh
    return sorted(found, key=lambda each: (each.given is None, each.number))


class Tasks:
    """The terms that are results of a region. Those with the same dimensions are one formula."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.script = tracer, tracer.script
        self.options = JitOptions(tracer.options.device, tracer.relaxed, strict=False)
        self.terms = self.steps = 0
        self._outputs: dict[tuple[Any, ...], tuple[str, list[Term]]] = {}

    def numbered(self, term: Term) -> Term:
        self.terms += 1
        return dataclasses.replace(term, number=self.terms)

    def text(self, term: Term) -> str:
        name, outputs = self._outputs.setdefault(term.dims, (self.script.variable(), []))
        outputs.append(term)
        return f"{name}[{len(outputs) - 1}]"

    def finish(self) -> None:
        """Building the tasks has no effect and may fail, so it is among the guards."""
        script, name = self.script, self.script.name
        for dims, (variable, outputs) in self._outputs.items():
            given, steps, positions = _formula(outputs)
            self.steps = max(self.steps, len(steps))
            arrays = [script.call(along, held.text, *script.names(each.dims, dims)) for each, held in given]
            spelt = []
            for function, operands, keywords in steps:
                texts = [
                    str(x) if isinstance(x, int) else script.call(Constant, self.tracer.text(x.value)) for x in operands
                ]
                spelt.append(script.call(FormulaStep, name(function), f"({', '.join(texts)},)", name(keywords)))
            formula = script.call(Formula, str(len(given)), f"({', '.join(spelt)},)", name(positions))
            rest = script.names(self.options, [each.dtype for each in outputs])
            call = script.call(for_dask.mapped, formula, f"[{', '.join(arrays)}]", *rest)
            script.lines.append(f"{variable} = {call}")
            script.dear.add(variable)

    def explanations(self) -> list[Explanation]:
        found = []
        for dims, (_, outputs) in self._outputs.items():
            given, steps, positions = _formula(outputs)
            steps = [x._replace(operands=tuple(map(_today, x.operands))) for x in steps]
            arrays = [along(held.today, each.dims, dims) for each, held in given]
            for each in for_dask.mappings(Formula(len(given), tuple(steps), positions), arrays, self.options):
                blocks = math.prod(map(len, each.chunks))
                note = f"Dask runs this as one task for each of {blocks:,} blocks; the sizes are those of the first"
                explanation = jitted(each.task.formula, each.task.options).explain(*each.first_blocks())
                found.append(dataclasses.replace(explanation, notes=(note,)))
        return found


def _today(operand: Any) -> Any:
    return Constant(peek(operand.value)) if type(operand) is Constant else operand


def _formula(outputs: list[Term]) -> tuple[list[tuple[Term, Held]], list[FormulaStep], tuple[int, ...]]:
    """Its inputs, its steps with the stand-ins of numbers as constants, and the positions of its outputs."""
    positions = {each: n for n, each in enumerate(_beneath(outputs))}
    given = [(each, each.given) for each in positions if each.given is not None]
    steps = [
        FormulaStep(x.function, tuple(positions[y] if type(y) is Term else Constant(y) for y in x.operands), x.keywords)
        for x in positions
        if x.given is None
    ]
    return given, steps, tuple(positions[each] for each in outputs)


def made_up(value: Any) -> Any:
    """An array of one element with the dtype and the axes of a term."""
    return np.ones((1,) * value.ndim, value.dtype) if type(value) is Term else peek(value)
