"""Brings buffers to the device, and into the arrangement, in which a plan reads them."""

from collections.abc import Callable

from fusion._run.devices import cpu
from fusion.core.backend import Backend, Memory
from fusion.core.dtypes import DType, Shape
from fusion.core.graph import Buffer, Node
from fusion.core.products import Packing


def move(memory: Memory, source: Backend | None, target: Backend | None, shape: Shape, dtype: DType) -> Memory:
    """The memory as it is if it is on `target`, else a copy there. None is the host."""
    if source is target:
        return memory
    if source is not None:
        host = cpu().allocate(shape, dtype)
        source.download(memory, host)
        memory = host
    return memory if target is None else target.upload(memory)


def memory_on(node: Node, home: Backend | None) -> Memory:
    """The contents of a buffer node, there. Constants are sent to each device once."""
    held: Buffer = node.attribute
    if held.memory is None and held.fill is not None:
        held.memory = held.fill()
    if not held.constant or home is None or held.backend is home:
        return move(held.memory, held.backend, home, node.shape, node.dtype)
    return sent_once(held, home, lambda: move(held.memory, held.backend, home, node.shape, node.dtype))


def sent_once(held: Buffer, home: Backend, send: Callable[[], Memory]) -> Memory:
    """A device's copy of a buffer that never changes."""
    if held.copies is None:
        held.copies = {}
    if home not in held.copies:
        held.copies[home] = send()
    return held.copies[home]


def packed(held: Buffer, backend: Backend, packing: Packing, memory: Memory) -> Memory:
    """The packed form of a buffer, made once unless the buffer may change unseen. `memory` is it on `backend`."""
    if held.shared:
        return packing.pack(memory)
    if held.packed is None:
        held.packed = {}
    key = backend, packing.key
    if key not in held.packed:
        held.packed[key] = packing.pack(memory)
    return held.packed[key]
