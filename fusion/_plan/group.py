"""The nodes of one kernel while it is being gathered."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fusion._plan import costs
from fusion._plan.space import Map, Space
from fusion.core.dtypes import Shape


@dataclass(eq=False, slots=True)
class Use:
    """A group's need for a node's elements at `map`, or for its memory if that is None."""

    group: "Group"
    map: Map | None
    reduced: bool = False  # wanted inside a reduction
    value: "Value | None" = None


@dataclass(eq=False, slots=True)
class Value:
    """A node at one map: loaded from memory, or computed from `operands`.

    `address` is where a gather reads or a place writes, and `loop` what a reduction or a scan runs over.
    """

    node: int
    map: Map
    loaded: bool = False
    operands: list[Use] = field(default_factory=list)
    address: Map | None = None
    loop: int = 0


@dataclass(eq=False, slots=True)
class Group:
    """One kernel. Groups are made from the last to run to the first, and so are their values."""

    number: int
    kind: tuple[Shape, int]  # the shape and the product of its first value
    space: Space
    reason: str
    terms: costs.Terms
    values: list[Value] = field(default_factory=list)
    stores: list[tuple[int, Use, Map]] = field(default_factory=list)  # node, value, address
    operands: set[Hashable] = field(default_factory=set)  # the nodes and maps that it reads, if nothing more joins
    scalars: set[int] = field(default_factory=set)
    cost: int = 0
    product: int | None = None
    apart: int | None = None  # a sort or a Fourier transform, which shares its launch with nothing
    scatters: bool = False
    split: bool = False  # holds a reduction that the dispatcher must remain able to cut into parts
    ordered: bool = False  # holds a reduction that takes its row in order, directly inside loop 0
    scans: bool = False  # holds a scan, and so has one loop inside loop 0
    long_scan: bool = False  # holds one that the dispatcher must remain able to cut into parts
    serial: bool = False  # holds one that may keep all the work on its few lines within as many threads
    places: bool = False

    def has_room(self, share: float = 1) -> bool:
        return (
            len(self.operands) + len(self.stores) < self.terms.operands * share
            and len(self.scalars) < self.terms.scalars * share
            and self.cost < self.terms.cost * share
        )
