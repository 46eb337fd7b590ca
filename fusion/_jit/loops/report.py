"""What `explain` says of a loop that is machine code."""

import functools
from dataclasses import dataclass, field

from fusion._jit.kernel_report import places_of
from fusion.core.backend import Backend
from fusion.core.nest import Nest, Value, statements_in
from fusion.core.operations import Op


@dataclass(frozen=True, eq=False)
class LoopReport:
    """A loop with all that is inside it. `parallel` are the first lines of those whose rounds run side by side."""

    _nest: Nest = field(repr=False)
    _backend: Backend = field(repr=False)
    lines: tuple[tuple[str, int], ...]
    parallel: tuple[tuple[str, int], ...]
    bytes_read: int  # those of the arrays that it is given, each once
    bytes_written: int

    kind = "loop"
    reason = "the loop is over"

    @property
    def operations(self) -> tuple[str, ...]:
        """The primitives that it computes, in order."""
        values = (each for each in statements_in(self._nest.body) if isinstance(each, Value))
        return tuple(str(each.op) for each in values if isinstance(each.op, Op))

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
