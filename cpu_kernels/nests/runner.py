"""Calls a compiled nest."""

import ctypes
import hashlib
import struct
from typing import Any

import numpy as np

from fusion.core.dtypes import HostArray
from fusion.core.first_use import once
from fusion.core.nest import MOST_OPERANDS, Ending, Nest, Origin, Value, statements_in, word_format
from fusion.core.nest_passes import buffers_in
from fusion.cpu_kernels import compiler, pool, runtime
from fusion.cpu_kernels.code import CACHE_LINE, WORD_BYTES
from fusion.cpu_kernels.nests import context
from fusion.cpu_kernels.nests.statements import build_nest
from fusion.cpu_kernels.target import host_target

# The lock is held at the start, and an error that a signal's handler has set is raised at the end.
_NEST = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.py_object)
_RELEASE = ctypes.PYFUNCTYPE(None, ctypes.py_object)


@once
def _header() -> tuple[int, int]:
    compiler.provide_python(context.PYTHON_FUNCTIONS)
    return pool.pool_address(), runtime.dispatch_address()


class CpuNest:
    """Implements `NestRunner`."""

    def __init__(self, nest: Nest) -> None:
        module = build_nest(nest, host_target())
        key = f"nest {hashlib.sha256(str(module).encode()).hexdigest()}"
        unit = compiler.Unit(key, lambda: module, ["nest", "release"], is_scalar=True)
        if draws := {x.attribute[0] for x in statements_in(nest.body) if isinstance(x, Value) and x.op is Origin.DRAW}:
            compiler.provide_from(ctypes.CDLL(np.random._generator.__file__), draws)
        compiler.prepare([runtime.UNIT, unit])
        self._header = _header()
        function, release = compiler.load(unit)
        self._function, self._release = _NEST(function), _RELEASE(release)
        self._keeps, self._buffers = nest.keeps_buffers, len(buffers_in(nest.body))
        given, taken = (word_format(each.dtype for each in part) for part in (nest.parameters, nest.outputs))
        rest, after = (context.HEADER_WORDS - len(self._header)) * WORD_BYTES, len(nest.outputs) + 2 * self._buffers
        self._pack = struct.Struct(f"=2q{rest}x{given[1:]}{after * WORD_BYTES}x").pack
        skipped = (context.OPERANDS - context.SPENT - 1) * WORD_BYTES
        ending = f"=16x2q{skipped}x{MOST_OPERANDS * WORD_BYTES}s{len(nest.parameters) * WORD_BYTES}x{taken[1:]}"
        self._unpack = struct.Struct(ending).unpack_from

    def __call__(self, parameters: tuple[Any, ...], arrays: tuple[Any, ...], /) -> Ending:
        block, error = bytearray(self._pack(*self._header, *parameters)), None
        try:
            try:
                self._function(block, arrays)
            except BaseException as raised:
                if self._unpack(block)[0] != context.INTERRUPTED:
                    raise
                error = raised
            fault, spent, operands, *outputs = self._unpack(block)
            return Ending(fault, operands, outputs, spent, error, self._copies(block, outputs) if self._keeps else {})
        finally:
            if self._buffers:
                self._release(block)

    def _copies(self, block: bytearray, outputs: list[Any]) -> dict[int, HostArray]:
        copies = {}
        for start, size in struct.iter_unpack("=2q", block[len(block) - 2 * self._buffers * WORD_BYTES :]):
            if start and (address := start + CACHE_LINE & -CACHE_LINE) in outputs:
                copies[address] = copy = np.zeros(-(-size // WORD_BYTES) * WORD_BYTES, np.uint8)
                ctypes.memmove(copy.ctypes.data, address, size)
        return copies
