"""What a jitted call would do."""

import collections
from collections.abc import Hashable
from dataclasses import dataclass

from fusion._array.trace import Fallback
from fusion._jit.drawing import svg
from fusion._jit.kernel_report import KernelReport, places_of
from fusion._jit.loops.report import LoopReport
from fusion._jit.regions import Region
from fusion._jit.tape import Launches


@dataclass(frozen=True)
class Explanation:
    """`kernels` has one entry for each launch and each compiled loop, and `fallbacks` the work that NumPy does instead.

    `not_replayed` says why the function's Python runs on every call, or is None if it runs only once.
    In a notebook it is shown as the graph of operations, with a box around each kernel.
    """

    name: str
    kernels: list[KernelReport | LoopReport]
    fallbacks: list[Fallback]
    not_replayed: Fallback | None
    notes: tuple[str, ...] = ()
    in_python: tuple[Fallback, ...] = ()  # the lines that stay in Python, and do no array work there

    @property
    def _heading(self) -> str:
        return f"{self.name}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"

    def _remarks(self, shown: int) -> list[str]:
        """What a reader can act on comes first."""
        remarks = [f"compiled: {place}" for place in places_of(line for each in self.kernels for line in each.lines)]
        remarks += _some([f"not fused: {_with_advice(each)}" for each in self.fallbacks])
        if self.not_replayed is not None:
            remarks.append(f"some Python runs on every call: {self.not_replayed}")
        told = {(each.filename, each.line_number) for each in (*self.fallbacks, self.not_replayed) if each is not None}
        remarks += _some([f"in Python: {x}" for x in self.in_python if (x.filename, x.line_number) not in told])
        remarks += self.notes
        if len(self.kernels) > shown:
            remarks.append(f"{len(self.kernels) - shown:,} kernels are not shown")
        return remarks

    def __str__(self) -> str:
        counts = collections.Counter(map(str, self.kernels))
        shown = list(counts.items())[:_MOST_SHOWN]
        texts = [f"({count} times) {text}" if count > 1 else text for text, count in shown]
        kernels = [f"{n}. {text}" for n, text in enumerate(texts, 1)]
        return "\n  ".join([self._heading, *self._remarks(sum(count for _, count in shown)), *kernels])

    __repr__ = __str__

    def to_svg(self) -> str:
        """The picture that a notebook shows, as a self-contained SVG document."""
        loops = [" ".join(str(each).split()) for each in self.kernels if isinstance(each, LoopReport)]
        kernels = [each for each in self.kernels if isinstance(each, KernelReport)]
        return svg(self._heading, kernels, lambda shown: loops + self._remarks(shown + len(loops)))

    _repr_svg_ = to_svg

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x: auto">{self.to_svg()}</div>'


_MOST_SHOWN, _MOST_REMARKS = 12, 6


def _with_advice(fallback: Fallback) -> str:
    return f"{fallback}. {fallback.advice}" if fallback.advice else str(fallback)


def _some(remarks: list[str]) -> list[str]:
    hidden = len(remarks) - _MOST_REMARKS
    return remarks if hidden <= 0 else [*remarks[:_MOST_REMARKS], f"... and {hidden:,} more like these"]


class Report:
    """Gathers an explanation while a call is rehearsed."""

    def __init__(self) -> None:
        self.kernels: list[KernelReport] = []
        self.fallbacks: dict[Fallback, None] = {}
        self.python: dict[Hashable, Fallback] = {}
        self.loops: dict[Hashable, LoopReport] = {}
        self.too_small: list[tuple[str, int]] = []
        self.notes: list[str] = []
        self._regions = 0
        self._launches: dict[Hashable, list[Hashable]] = {}

    def add(self, region: Region, pays: bool, site: Hashable = None) -> None:
        """A site in a loop may be recorded again, as for another branch. Its kernels are shown once."""
        self._regions += 1
        if pays and region.tracer.translator is not None and site not in self._launches:
            for part in region.tracer.translator.explanations():
                self.kernels += part.kernels
                self.fallbacks.update(dict.fromkeys(part.fallbacks))
                self.notes += part.notes
        known = self._launches.setdefault(site, [])
        earlier = len(known)
        for n, step in enumerate(region.tracer.tape.steps):
            if isinstance(step, Launches):
                plan, lines = step.work.plan, tuple(region.tracer.lines_of(step.serials))
                slots = {buffer: slot for buffer, slot in enumerate(step.inputs) if type(slot) is int}
                slots.update(zip(plan.results, step.outputs, strict=True))
                shared = {buffer: ("slot", self._regions, slot) for buffer, slot in slots.items()}
                for each in plan.steps:
                    if (each.launch.kernel, each.launch.extents) not in known[:earlier]:
                        known.append((each.launch.kernel, each.launch.extents))
                        self.kernels.append(KernelReport(each, plan.backend, (self._regions, n), shared, lines))
                if not pays:
                    self.too_small += lines or [("", 0)]

    def explanation(self, name: str, not_replayed: Fallback | None) -> Explanation:
        places = " and ".join(places_of(line for line in self.too_small if line[1])) or "the work"
        advice = "larger arrays, or strict=True, get the kernels"
        notes = (f"at these sizes {places} runs as written, which is quicker: {advice}",) if self.too_small else ()
        return Explanation(
            name,
            [*self.kernels, *self.loops.values()],
            [*self.fallbacks],
            not_replayed,
            (*notes, *self.notes),
            tuple(self.python.values()),
        )
