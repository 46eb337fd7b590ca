"""Binds launches by their patterns: what is left of one without the numbers of its buffers and its scalar cells.

The layers of a network have a few patterns between them, and each is worked out once. Where sizes vary, each has cases
of its own. So sizes for which one kernel is arranged otherwise repeat only that choice, and other plans share it.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion.core import formulas
from fusion.core.backend import Runner
from fusion.core.cases import Cases
from fusion.core.dtypes import INT64, HostArray
from fusion.core.kernel import Launch
from fusion.core.ledger import SizeLedger, ledger_of, variables_in
from fusion.core.sizes import Size, later, map_sizes, most, packed_words
from fusion.cpu_kernels import runtime
from fusion.cpu_kernels.stages import AnyVariant, Stage

# In a pattern, the words from here on are blanks: for the scratch buffer, then for its own numbers as it meets them.
# Further on they are for the addresses of its kernels. No size of an array in memory comes near.
_BLANKS, _ADDRESSES, _END = 1 << 62, (1 << 62) + (1 << 32), (1 << 62) + (1 << 33)
_MOST_PATTERNS, _MOST_FILLINGS = 2048, 64
_FEW_UNITS = 8  # share the cases of their plan, which are quicker to ask than one for each

Unit = tuple[Launch, ...]  # launches whose stages are chosen together
# The work of a unit, and the bytes that it needs in the scratch buffer of this number.
Planner = Callable[[Unit, int], tuple[Sequence[Stage | runtime.Repetition], int]]
Loader = Callable[[Sequence[AnyVariant]], dict[AnyVariant, int]]


@dataclasses.dataclass(eq=False, slots=True)
class _Form:
    """Of a pattern's words: how many there are, and which blank each of some `places` has."""

    length: int
    places: list[int]
    blanks: list[int]
    variants: list[AnyVariant]
    tasks: int


class _Worked(NamedTuple):
    """The `words` are 0 where they are blank."""

    form: _Form
    words: bytes
    cycles: int
    scratch_bytes: int


def _blanked(unit: Unit) -> tuple[Unit, list[int]]:
    """The pattern, and the numbers that it lacks."""
    found: dict[tuple[bool, int], int] = {}

    def blank(number: int, is_cell: bool = False) -> int:
        return number if number < 0 else found.setdefault((is_cell, number), _BLANKS + 1 + len(found))

    def of(launch: Launch) -> Launch:
        product, attention = launch.product, launch.attention
        return dataclasses.replace(
            launch,
            accesses=tuple([each._replace(buffer=blank(each.buffer)) for each in launch.accesses]),
            scalars=tuple([blank(cell, True) for cell in launch.scalars]),
            product=product and product.with_operands([x._replace(buffer=blank(x.buffer)) for x in product.operands]),
            attention=attention and attention._replace(scores=of(attention.scores)),
        )

    return tuple(map(of, unit)), [number for _, number in found]


def _worked(plan: Planner, pattern: Unit) -> _Worked:
    work, scratch_bytes = plan(pattern, _BLANKS)
    variants: dict[AnyVariant, int] = {}

    def address_of(variant: AnyVariant) -> int:
        return variants.setdefault(variant, _ADDRESSES + len(variants))

    tasks = [each.task(address_of) if isinstance(each, Stage) else each.task() for each in work]
    words = [word for task in tasks for word in runtime.words_of(task)]
    blanks = {n: word for n, word in enumerate(words) if type(word) is int and _BLANKS <= word < _END}
    form = _Form(len(words), list(blanks), list(blanks.values()), list(variants), len(tasks))
    filled = packed_words("q", [0 if n in blanks else word for n, word in enumerate(words)])
    return _Worked(form, filled, sum(math.floor(task.cycles) for task in tasks), scratch_bytes)


_cases: dict[Hashable, Cases[Unit, _Worked]] = {}


def _cases_of(plan: Planner, pattern: Unit, key: Hashable) -> Cases[Unit, _Worked]:
    """They take nothing for granted, since they outlive the conditions under which they were first asked for."""
    if (cases := _cases.get(key)) is None:
        if len(_cases) >= _MOST_PATTERNS:
            _cases.clear()
        ledger, variables = SizeLedger(), variables_in(pattern)
        for name, value in variables.items():
            ledger.variable(name, value)
        cases = _cases[key] = Cases(functools.partial(_worked, plan), ledger.adopted(pattern), tuple(variables))
    return cases


class Patterns:
    """Those of a sequence of units."""

    def __init__(self, units: Sequence[Unit], plan: Planner, load: Loader, buffers: int, cells: int) -> None:
        self._load, self._buffers, self._cells = load, buffers, cells
        ledger = ledger_of(tuple(units))
        self._variables = {} if ledger is None else ledger.variables
        self._patterns: list[_Worked | tuple[Cases[Unit, _Worked], list[int]]] = []
        self._uses: list[tuple[int, list[int]]] = []
        self._fillings: dict[tuple[_Form, ...], tuple[HostArray, int]] = {}
        numbered: dict[Hashable, int] = {}
        texts: dict[int, str] = {}

        def text(size: Size) -> str:
            if size.serial not in texts:  # a formula that is written out may be exponentially long
                texts[size.serial] = hashlib.sha256(formulas.formula(size, text).encode()).hexdigest()
            return texts[size.serial]

        for pattern, numbers in map(_blanked, units):
            key: Any = map_sizes(text, pattern)
            if (number := numbered.setdefault(key, len(numbered))) == len(self._patterns):
                if key is pattern or len(units) <= _FEW_UNITS:
                    self._patterns.append(_worked(plan, pattern))
                else:
                    cases = _cases_of(plan, pattern, key)
                    self._patterns.append((cases, [*map(list(self._variables).index, cases.variables)]))
            self._uses.append((number, [buffers, *numbers]))

    def runner(self) -> Runner:
        """`later`, if sizes vary."""
        worked = [each for each in self._patterns if isinstance(each, _Worked)]
        if len(worked) == len(self._patterns):
            return later(self._filled, *self._gathered(worked))
        return later(self._for_values, *self._variables.values())

    def _for_values(self, *values: int) -> Runner:
        worked = [x if isinstance(x, _Worked) else x[0](*[values[n] for n in x[1]]) for x in self._patterns]
        return self._filled(*self._gathered(worked))

    def _gathered(self, worked: list[_Worked]) -> tuple[Any, ...]:
        forms, words, cycles, scratch = zip(*worked, strict=True) if worked else ((), (), (), ())
        filling, tasks = self._fillings.get(forms) or self._filling(forms)
        uses = [n for n, _ in self._uses]
        return filling, tasks, sum([cycles[n] for n in uses]), most(0, *scratch), *[words[n] for n in uses]

    def _filled(self, filling: HostArray, tasks: int, cycles: int, scratch_bytes: int, *words: bytes) -> Runner:
        whole = np.frombuffer(b"".join(words), INT64) + filling
        return runtime.runner_of(whole.tobytes(), tasks, cycles, self._buffers, self._cells, scratch_bytes)

    def _filling(self, forms: tuple[_Form, ...]) -> tuple[HostArray, int]:
        """What is added to the words, and the number of tasks. The kernels that are new are compiled."""
        found = self._load([variant for form in forms for variant in form.variants])
        addresses = [[found[variant] for variant in form.variants] for form in forms]
        filling, start = np.zeros(sum(forms[n].length for n, _ in self._uses), INT64), 0
        for n, numbers in self._uses:
            for place, blank in zip(forms[n].places, forms[n].blanks, strict=True):
                is_address = blank >= _ADDRESSES
                filling[start + place] = addresses[n][blank - _ADDRESSES] if is_address else numbers[blank - _BLANKS]
            start += forms[n].length
        if len(self._fillings) >= _MOST_FILLINGS:
            self._fillings.clear()
        made = self._fillings[forms] = filling, sum(forms[n].tasks for n, _ in self._uses)
        return made
