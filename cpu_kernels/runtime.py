"""Runs compiled kernels from Python through builtins of generated code, which cost a tenth of a ctypes call.

A kernel is a function `kernel(parameters, buffers, scalars, begin, end)`. `parameters` points to its task's words,
`buffers` to the data addresses of the runner's arrays, and `scalars` to the scalar block. It does the items from
`begin` up to `end`, which is never none, and any cut of its items into ranges must give the same result.
After the addresses of the arrays comes that of the call's own scratch memory, if the runner asks for any.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fusion.core.backend import Runner
from fusion.core.dtypes import DType, HostArray, Shape
from fusion.core.first_use import once
from fusion.core.sizes import least, most, packed_words
from fusion.cpu_kernels import allocator, compiler, pool
from fusion.cpu_kernels.code import BYTE, CACHE_LINE, INT, POINTER, VOID, WORD, WORD_BYTES, Code, Value, Word
from fusion.cpu_kernels.target import Target, host_target

# A launch on the pool took 0.6 µs more than a call, and two threads began to win at about 3 µs of work.
CYCLES_PER_THREAD = 8_000
# Small jobs are cut finely, since the last chunk is what the others wait for. In large jobs, chunks of 12,000 cycles
# were 3% slower than these.
_FINE_CHUNK_CYCLES, _MOST_FINE_CHUNKS = 6_000, 64
_COARSE_CHUNK_CYCLES, _MOST_COARSE_CHUNKS = 50_000, 4096
# Shorter work keeps the interpreter lock: another Python thread that took it might keep it for milliseconds.
_CYCLES_WITH_LOCK = 24_000
# From here on scratch memory comes in huge pages, and is kept. Less would push the blocks of results out of the list.
_LARGE_SCRATCH = 4 << 20

# A program is a bytes object of words: a header, and then each task followed by its parameters.
_POOL, _ALLOCATOR, _BUFFER_COUNT, _SCALAR_BYTES, _SCRATCH_BYTES, _UNLOCKS, _TASK_COUNT, _HEADER_WORDS = range(8)
_KERNEL, _ITEMS, _GRAIN, _THREADS, _PARAMETER_COUNT, _TASK_WORDS = range(6)

# The first field of an ndarray, which is all that the C macro `PyArray_DATA` reads. NumPy's binary interface fixes it,
# and has no function in its place.
DATA_OFFSET = object.__basicsize__
_METH_FASTCALL = 0x80

_PYTHON_FUNCTIONS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyErr_SetString",
    "PyObject_Type",
    "PyType_IsSubtype",
    "PyBytes_AsString",
    "PyBytes_Size",
    "PyErr_NoMemory",
    "PyMem_RawMalloc",
    "PyMem_RawFree",
)
_PYTHON_OBJECTS = {
    "fusion_none": None,
    "fusion_bytes": bytes,
    "fusion_ndarray": np.ndarray,
    "fusion_dtype": np.dtype,
    "fusion_type_error": TypeError,
}


@dataclass(frozen=True, slots=True)
class Task:
    """A compiled kernel with its sizes. `items` are the pieces that can run apart; `cycles` estimates them all."""

    address: int
    parameters: tuple[int, ...]
    items: int
    cycles: float


class Repetition(NamedTuple):
    """`size` bytes, to be written `times` times in a row. Offsets are in bytes."""

    source_buffer: int
    source_offset: int
    buffer: int
    offset: int
    size: int
    times: int

    def task(self) -> Task:
        return Task(_addresses()["repeat"], tuple(self), 1, 0)


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def make_runner(tasks: Sequence[Task], buffer_count: int, scalar_cells: int, scratch_bytes: int = 0) -> Runner:
    """A builtin that runs the tasks in order, given at least this many buffers and scalar cells."""
    words = packed_words("q", [word for task in tasks for word in words_of(task)])
    cycles = sum(math.floor(task.cycles) for task in tasks)
    return runner_of(words, len(tasks), cycles, buffer_count, scalar_cells, scratch_bytes)


def words_of(task: Task) -> list[int]:
    cycles = math.floor(task.cycles)
    fine = least(cycles // _FINE_CHUNK_CYCLES, _MOST_FINE_CHUNKS)
    coarse = least(cycles // _COARSE_CHUNK_CYCLES, _MOST_COARSE_CHUNKS)
    grain = -(-task.items // most(1, fine, coarse))
    threads = least(cycles // CYCLES_PER_THREAD, -(-task.items // grain))
    return [task.address, task.items, grain, threads, len(task.parameters), *task.parameters]


def runner_of(
    words: bytes, tasks: int, cycles: int, buffer_count: int, scalar_cells: int, scratch_bytes: int
) -> Runner:
    """As `make_runner`, given the words of so many tasks, which take so many cycles."""
    header = [pool.pool_address(), _allocator(), buffer_count, scalar_cells * WORD_BYTES]
    header += [scratch_bytes, cycles // _CYCLES_WITH_LOCK, tasks]
    runner: Runner = _builtin("run", packed_words("q", header) + words)
    return runner


@once
def allocate_builtin() -> Callable[[Shape, DType], HostArray]:
    """A builtin like `np.empty`, for a tuple and a dtype."""
    allocate: Callable[[Shape, DType], HostArray] = _builtin("allocate", packed_words("q", [_allocator()]))
    return allocate


@once
def _allocator() -> int:
    return allocator.new_allocator(tuple(_addresses()[name] for name in allocator.HOOKS))


def dispatch_address() -> int:
    """That of the function which `pool.define_dispatch` writes."""
    return _addresses()["dispatch"]


def build_runtime(target: Target) -> ir.Module:
    """The module of the pool, the allocator, the two builtins and the kernel of a `Repetition`."""
    module = ir.Module()
    for name in _PYTHON_OBJECTS:
        ir.GlobalVariable(module, BYTE, name)
    allocator.define_hooks(module)
    _define_allocate(module)
    _define_repeat(module)
    _define_run(module, pool.define_dispatch(module, target))
    return module


UNIT = compiler.Unit(
    f"runtime {DATA_OFFSET}",
    lambda: build_runtime(host_target()),
    ("run", "allocate", "repeat", "dispatch", *allocator.HOOKS),
    counted=False,
)


@once
def _addresses() -> dict[str, int]:
    functions = (*_PYTHON_FUNCTIONS, *pool.PYTHON_FUNCTIONS, *allocator.PYTHON_FUNCTIONS)
    compiler.provide_python(functions)
    compiler.provide({name: id(value) for name, value in _PYTHON_OBJECTS.items()})
    return dict(zip(UNIT.names, compiler.load(UNIT), strict=True))


@once
def _method(name: str) -> int:
    method = _Method(name.encode(), _addresses()[name], _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # builtins point to it, and may outlive this module
    return ctypes.addressof(method)


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _builtin(name: str, words: bytes) -> Any:
    return _new_builtin(_method(name), words, None)


def _python_object(code: Code, name: str) -> Word:
    return code.address(code.module.globals[name])


def _contents(code: Code, bytes_object: Word) -> Word:
    return code.word(code.call("PyBytes_AsString", WORD, bytes_object))


def _require(code: Code, condition: Value, message: str) -> None:
    with code.when(code.builder.not_(condition), likely=False):
        text = bytearray(message.encode() + b"\0")
        constant = ir.GlobalVariable(code.module, ir.ArrayType(BYTE, len(text)), code.module.get_unique_name("message"))
        constant.initializer, constant.linkage, constant.global_constant = constant.value_type(text), "private", True
        code.call("PyErr_SetString", VOID, _python_object(code, "fusion_type_error"), code.address(constant))
        code.finish(0)


def _require_instance(code: Code, instance: Word, name: str, message: str) -> None:
    actual, expected = code.call("PyObject_Type", WORD, instance), _python_object(code, name)
    code.call("Py_DecRef", VOID, actual)  # the instance holds its type
    with code.when(actual.differs(expected)):
        is_subtype = code.call("PyType_IsSubtype", INT, actual, expected)
        _require(code, code.builder.icmp_signed("!=", is_subtype, INT(0)), message)


def _define_allocate(module: ir.Module) -> None:
    code = Code(module, "allocate", WORD, [WORD, POINTER, WORD])
    own, arguments, count = code.arguments
    message = "allocate takes a tuple and a dtype"
    _require(code, count.equals(2), message)
    shape, dtype = code.cell(arguments, 0).get(), code.cell(arguments, 1).get()
    _require_instance(code, dtype, "fusion_dtype", message)
    code.finish(code.call("new_array", WORD, code.cell(_contents(code, own)).get(), shape, dtype))


def _define_repeat(module: ir.Module) -> None:
    code = Code(module, "repeat", VOID, [WORD] * 5)
    parameters, buffers = code.arguments[:2]
    words = (code.cell(parameters, n).get() for n in range(len(Repetition._fields)))
    source_buffer, source_offset, buffer, offset, size, times = words
    source, start = code.cell(buffers, source_buffer).get() + source_offset, code.cell(buffers, buffer).get() + offset
    with code.loop(0, times) as n:
        code.call("memcpy", WORD, start + n * size, source, size)
    code.finish()


def _take_scratch(code: Code, blocks: Word, size: Word) -> Word:
    """Room for `size` bytes after the next cache line begins. The function fails if there is none."""
    scratch = code.variable(0)
    with code.when(size > 0):
        with code.builder.if_else(size >= _LARGE_SCRATCH) as (large, small):
            with large:
                scratch.set(code.call("block_malloc", WORD, blocks, size + CACHE_LINE))
            with small:
                scratch.set(code.call("PyMem_RawMalloc", WORD, size + CACHE_LINE))
        with code.when(scratch.get().equals(0), likely=False):
            code.finish(code.call("PyErr_NoMemory", WORD))
    return scratch.get()


def _return_scratch(code: Code, blocks: Word, size: Word, scratch: Word) -> None:
    with code.when(size > 0), code.builder.if_else(size >= _LARGE_SCRATCH) as (large, small):
        with large:
            code.call("block_free", VOID, blocks, scratch, 0)
        with small:
            code.call("PyMem_RawFree", VOID, scratch)


def _define_run(module: ir.Module, dispatch: ir.Function) -> None:
    code = Code(module, "run", WORD, [WORD, POINTER, WORD])
    own, arguments, count = code.arguments
    program = _contents(code, own)
    pool_address, blocks, buffer_count, scalar_bytes, scratch_bytes, unlocks, task_count = (
        code.cell(program, field).get() for field in range(_HEADER_WORDS)
    )
    _require(code, count > buffer_count, "a runner was given too few buffers")
    scalars = code.cell(arguments).get()
    _require_instance(code, scalars, "fusion_bytes", "a runner's scalars must be bytes")
    _require(code, code.call("PyBytes_Size", WORD, scalars) >= scalar_bytes, "a runner was given too few scalars")
    cells = _contents(code, scalars)
    buffers = code.address(code.builder.alloca(WORD, count.value))
    with code.loop(0, buffer_count) as number:
        array = code.cell(arguments, number + 1).get()
        _require_instance(code, array, "fusion_ndarray", "a runner's buffers must be ndarrays")
        code.cell(buffers, number).set(code.cell(array + DATA_OFFSET).get())

    scratch = _take_scratch(code, blocks, scratch_bytes)
    code.cell(buffers, buffer_count).set(scratch + CACHE_LINE & -CACHE_LINE)

    thread_state = code.variable(0)
    with code.when(unlocks.differs(0)):
        thread_state.set(code.call("PyEval_SaveThread", WORD))
    cursor = code.variable(program + _HEADER_WORDS * WORD_BYTES)
    with code.loop(0, task_count):
        task = cursor.get()
        kernel, items, grain, threads, length = (code.cell(task, field).get() for field in range(_TASK_WORDS))
        parameters = task + _TASK_WORDS * WORD_BYTES
        code.call(dispatch, VOID, pool_address, kernel, parameters, buffers, cells, items, grain, threads, 0)
        cursor.set(parameters + length * WORD_BYTES)
    with code.when(unlocks.differs(0)):
        code.call("PyEval_RestoreThread", VOID, thread_state.get())
    _return_scratch(code, blocks, scratch_bytes, scratch)
    none = _python_object(code, "fusion_none")
    code.call("Py_IncRef", VOID, none)
    code.finish(none)
