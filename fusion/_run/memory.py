"""Weights in the arrangement that a product kernel reads them in."""

from fusion.core.backend import Backend, Memory
from fusion.core.graph import Buffer
from fusion.core.products import Packing


def packed(held: Buffer, home: Backend | None, packing: Packing, memory: Memory) -> Memory:
    """The packed form of a buffer, made once unless the buffer may change unseen. `memory` is it at `home`."""
    if held.shared:
        return packing.pack(memory)
    if held.packed is None:
        held.packed = {}
    key = home, packing.key
    if key not in held.packed:
        held.packed[key] = packing.pack(memory)
    return held.packed[key]
