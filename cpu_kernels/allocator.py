"""Memory for results: ordinary ndarrays that own their data, made through NumPy's allocation hook.

Fresh pages cost more than most kernels, since the system must zero them. So the blocks of large arrays are kept when
their arrays die, up to a bound, and handed out again. They also start on a page, which lets stores stream.
"""

import ctypes
import os
import sys
from typing import Any

import numpy as np
from llvmlite import ir

from fusion.cpu_kernels.code import INT, VOID, WORD, WORD_BYTES, Code, Word, WordCell

# Below this many elements the C library recycles memory itself, and switching NumPy's allocator costs too much.
_LARGE = 1 << 14
_PAGE = 4096
_KEPT_BLOCKS = 16
# Adding a number to 2**24 float32 took 2.2 ms into a kept block and 5 ms into a fresh one. Offering kept blocks back
# to the system with MADV_FREE made that 3 ms, so they are bounded instead.
_KEPT_BYTES = 512 << 20
_KEPT_SHARE_OF_MEMORY = 16
_MOST_AXES = 64

# The allocator's words. Kept blocks are listed newest first. NumPy calls us with the interpreter lock held.
_NEW_ARRAY, _SET_HANDLER, _ARRAY_TYPE, _HANDLER, _CONTEXT, _MALLOC, _FREE, _ROOM, _COUNT, _BLOCKS = range(10)
# The words before a block.
_ORIGIN, _CAPACITY = -1, -2
_PADDING = _PAGE + 2 * WORD_BYTES

# Positions in NumPy's table of C functions, which are part of its stable binary interface.
_PYARRAY_NEW_FROM_DESCR, _PYDATAMEM_SET_HANDLER, _PYDATAMEM_DEFAULT_HANDLER = 94, 304, 306
_CAPSULE_NAME = b"mem_handler"

HOOKS = ("block_malloc", "block_calloc", "block_realloc", "block_free")
PYTHON_FUNCTIONS = ("PyTuple_Size", "PyTuple_GetItem", "PyNumber_AsSsize_t", "PyErr_Occurred", "Py_IncRef", "Py_DecRef")


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("hooks", ctypes.c_void_p * len(HOOKS)),
    )


class _MemoryStatus(ctypes.Structure):
    """Windows's `MEMORYSTATUSEX`."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 6),
    )


def physical_memory() -> int:
    """The machine's memory in bytes, or 0 if the system does not say."""
    if sys.platform == "win32":
        status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
        ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
        return int(status.physical)
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (ValueError, OSError):
        return 0


def new_allocator(hooks: tuple[int, ...]) -> int:
    """The address of an allocator's words, given those of the compiled `HOOKS`. It lasts as long as the process."""
    capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    multiarray: Any = __import__("numpy._core._multiarray_umath", fromlist=["_ARRAY_API"])
    table = ctypes.cast(capsule_pointer(multiarray._ARRAY_API, None), ctypes.POINTER(ctypes.c_void_p))
    default_capsule = ctypes.py_object.from_address(table[_PYDATAMEM_DEFAULT_HANDLER]).value
    # Blocks come from NumPy's own allocator, which asks for huge pages.
    default = _Handler.from_address(capsule_pointer(default_capsule, _CAPSULE_NAME))

    words = (ctypes.c_int64 * (_BLOCKS + _KEPT_BLOCKS))()
    handler = _Handler(b"fusion", 1, ctypes.addressof(words), hooks)
    capsule = new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)
    words[_NEW_ARRAY], words[_SET_HANDLER] = table[_PYARRAY_NEW_FROM_DESCR], table[_PYDATAMEM_SET_HANDLER]
    words[_ARRAY_TYPE], words[_HANDLER] = id(np.ndarray), id(capsule)
    words[_CONTEXT], words[_MALLOC], words[_FREE] = default.context or 0, default.hooks[0], default.hooks[-1]
    if getattr(sys, "_is_gil_enabled", lambda: True)():  # nothing else guards the list of kept blocks
        words[_ROOM] = min(_KEPT_BYTES, physical_memory() // _KEPT_SHARE_OF_MEMORY or _KEPT_BYTES)
    # Arrays may outlive this module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, handler, capsule, _CAPSULE_NAME)))
    return ctypes.addressof(words)


def define_hooks(module: ir.Module) -> None:
    """Write the `HOOKS`, and `new_array(allocator, shape, dtype)`, which gives a new reference or raises."""
    _define_take(module)
    _define_evict(module)
    _define_malloc(module)
    _define_free(module)
    _define_calloc_and_realloc(module)
    _define_new_array(module)


def _kept(code: Code, allocator: Word, position: Word) -> WordCell:
    return code.cell(allocator, position + _BLOCKS)


def _define_take(module: ir.Module) -> None:
    """`take(allocator, position)` removes a block from the list and gives it."""
    code = Code(module, "take", WORD, [WORD, WORD])
    allocator, position = code.arguments
    count, room = code.cell(allocator, _COUNT), code.cell(allocator, _ROOM)
    block = _kept(code, allocator, position).get()
    count.set(count.get() - 1)
    room.set(room.get() + code.cell(block, _CAPACITY).get())
    with code.loop(position, count.get()) as later:
        _kept(code, allocator, later).set(_kept(code, allocator, later + 1).get())
    code.finish(block)


def _release(code: Code, allocator: Word, block: Word) -> None:
    free, context = code.cell(allocator, _FREE).get(), code.cell(allocator, _CONTEXT).get()
    code.call(free, VOID, context, code.cell(block, _ORIGIN).get(), code.cell(block, _CAPACITY).get() + _PADDING)


def _define_evict(module: ir.Module) -> None:
    """`evict(allocator)` releases the oldest block, and gives its capacity."""
    code = Code(module, "evict", WORD, [WORD])
    (allocator,) = code.arguments
    block = code.call("take", WORD, allocator, code.cell(allocator, _COUNT).get() - 1)
    capacity = code.cell(block, _CAPACITY).get()
    _release(code, allocator, block)
    code.finish(capacity)


def _define_malloc(module: ir.Module) -> None:
    code = Code(module, "block_malloc", WORD, [WORD, WORD])
    allocator, size = code.arguments
    count = code.cell(allocator, _COUNT)
    with code.loop(0, count.get()) as position:
        capacity = code.cell(_kept(code, allocator, position).get(), _CAPACITY).get()
        with code.when(capacity >= size), code.when(capacity - size <= size // 8):
            code.finish(code.call("take", WORD, allocator, position))
    # As much is released as is asked for, so that blocks of sizes no longer in use do not raise the peak.
    released = code.variable(0)
    with code.forever() as enough:
        code.leave(enough, code.builder.or_(count.get().equals(0), released.get() >= size))
        released.set(released.get() + code.call("evict", WORD, allocator))
    malloc, context = code.cell(allocator, _MALLOC).get(), code.cell(allocator, _CONTEXT).get()
    origin = code.call(malloc, WORD, context, size + _PADDING)
    with code.when(origin.equals(0)):
        code.finish(0)
    block = (origin + _PADDING) & -_PAGE
    code.cell(block, _ORIGIN).set(origin)
    code.cell(block, _CAPACITY).set(size)
    code.finish(block)


def _define_free(module: ir.Module) -> None:
    code = Code(module, "block_free", VOID, [WORD, WORD, WORD])
    allocator, block, _ = code.arguments
    with code.when(block.equals(0)):
        code.finish()
    count, room = code.cell(allocator, _COUNT), code.cell(allocator, _ROOM)
    capacity = code.cell(block, _CAPACITY).get()
    with code.forever() as fits:
        code.leave(fits, code.builder.and_(count.get() < _KEPT_BLOCKS, capacity <= room.get()))
        with code.when(count.get().equals(0)):
            _release(code, allocator, block)
            code.finish()
        code.call("evict", WORD, allocator)
    with code.loop(0, count.get()) as distance:
        position = count.get() - distance
        _kept(code, allocator, position).set(_kept(code, allocator, position - 1).get())
    _kept(code, allocator, code.word(0)).set(block)
    count.set(count.get() + 1)
    room.set(room.get() - capacity)
    code.finish()


def _define_calloc_and_realloc(module: ir.Module) -> None:
    code = Code(module, "block_calloc", WORD, [WORD, WORD, WORD])
    allocator, count, size = code.arguments
    block = code.call("block_malloc", WORD, allocator, count * size)
    with code.when(block.differs(0)):
        code.call("memset", WORD, block, INT(0), count * size)
    code.finish(block)

    code = Code(module, "block_realloc", WORD, [WORD, WORD, WORD])
    allocator, old, size = code.arguments
    with code.when(old.differs(0)):  # a selection is cut down to its length, and is not copied if it fills a quarter
        capacity = code.cell(old, _CAPACITY).get()
        with code.when(size <= capacity), code.when(size >= capacity // 4):
            code.finish(old)
    block = code.call("block_malloc", WORD, allocator, size)
    with code.when(code.builder.and_(block.differs(0), old.differs(0))):
        code.call("memcpy", WORD, block, old, code.cell(old, _CAPACITY).get().at_most(size))
        code.call("block_free", VOID, allocator, old, 0)
    code.finish(block)


def _define_new_array(module: ir.Module) -> None:
    code = Code(module, "new_array", WORD, [WORD, WORD, WORD])
    allocator, shape, dtype = code.arguments
    rank = code.call("PyTuple_Size", WORD, shape)
    with code.when(rank < 0):
        code.finish(0)
    extents, elements = code.scratch(_MOST_AXES * WORD_BYTES), code.variable(1)
    with code.loop(0, rank.at_most(_MOST_AXES)) as axis:  # NumPy refuses more axes before it reads them
        extent = code.call("PyNumber_AsSsize_t", WORD, code.call("PyTuple_GetItem", WORD, shape, axis), 0)
        with code.when(extent < 0), code.when(code.call("PyErr_Occurred", WORD).differs(0)):
            code.finish(0)
        code.cell(extents, axis).set(extent)
        elements.set(elements.get() * extent)

    def create() -> Any:
        code.call("Py_IncRef", VOID, dtype)  # the array takes this reference
        function, array_type = code.cell(allocator, _NEW_ARRAY).get(), code.cell(allocator, _ARRAY_TYPE).get()
        return code.call(
            function, WORD, array_type, dtype, code.builder.trunc(rank.value, INT), extents, 0, 0, INT(0), 0
        )

    with code.when(elements.get() < _LARGE):
        code.finish(create())
    set_handler = code.cell(allocator, _SET_HANDLER).get()
    previous = code.call(set_handler, WORD, code.cell(allocator, _HANDLER).get())
    with code.when(previous.equals(0)):
        code.finish(0)
    array = create()
    code.call("Py_DecRef", VOID, code.call(set_handler, WORD, previous))
    code.call("Py_DecRef", VOID, previous)
    code.finish(array)
