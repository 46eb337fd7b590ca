"""What `explain` says of a loop that is machine code."""

import functools
from dataclasses import dataclass, field

from fusion._jit.kernel_report import places_of
from fusion.core.backend import Backend
from fusion.core.nest import Nest


@dataclass(frozen=True, eq=False)
class LoopReport:
    """A loop with all that is inside it. `parallel` are the first lines of those whose rounds run side by side."""

    _nest: Nest = field(repr=False)
    _backend: Backend = field(repr=False)
    lines: tuple[tuple[str, int], ...]
    parallel: tuple[tuple[str, int], ...]

    kind = "loop"

    @property
    def device(self) -> str:
        """The name of the device, as in `devices()`."""
        return self._backend.info.name

    @functools.cached_property
    def source(self) -> str:
        """The generated code: LLVM IR on the CPU, and OpenCL C elsewhere."""
        return self._backend.nest_source(self._nest)

    def __str__(self) -> str:
        shared = f"the rounds of {' and '.join(places_of(self.parallel))} run side by side"
        order = shared if self.parallel else "its rounds run in order"
        return f"loop on {self.device}, from {' and '.join(places_of(self.lines))}\n     {order}"

    __repr__ = __str__
