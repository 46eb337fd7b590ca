"""The words that a running nest shares with Python and with its threads, and the functions that serve it."""

from llvmlite import ir

from fusion.core.nest import MOST_OPERANDS
from fusion.cpu_kernels.code import CACHE_LINE, INT, VOID, WORD, Code
from fusion.cpu_kernels.pool import UNSIGNED_LONG

# After these come the parameters, the outputs, and two words for each buffer: its block of memory, and its size.
POOL, DISPATCH, FAULT, SPENT, CALLER, THREAD_STATE, OPERANDS = range(7)
HEADER_WORDS = OPERANDS + MOST_OPERANDS
INTERRUPTED = -3  # a fault

# A function counts its cycles down, and polls at 0. The first poll lets go of the interpreter lock, and each later one
# takes it back for a moment, which may mean waiting 5 ms for another thread.
FIRST_FUEL, CHUNK_FUEL, FUEL = 200_000, 1 << 20, 1 << 24

POLL, GROW = "poll_signals", "grow_buffer"
PYTHON_FUNCTIONS = ("PyErr_CheckSignals", "PyThread_get_thread_ident", "PyTuple_GetItem", "PyByteArray_AsString")


def define_helpers(module: ir.Module) -> None:
    _define_poll(module)
    _define_grow(module)


def _helper(module: ir.Module, name: str, arguments: int) -> Code:
    code = Code(module, name, WORD, [WORD] * arguments)
    code.function.linkage = "internal"
    code.function.attributes.add("noinline")
    code.function.attributes.add("cold")
    return code


def thread(code: Code) -> ir.Value:
    identity = code.call("PyThread_get_thread_ident", UNSIGNED_LONG)
    return identity if UNSIGNED_LONG == WORD else code.word(code.builder.zext(identity, WORD))


def _define_poll(module: ir.Module) -> None:
    """`poll(context)` gives the fault that any thread has met. In the caller's thread it handles signals."""
    code = _helper(module, POLL, 1)
    (context,) = code.arguments
    fault, state = code.cell(context, FAULT), code.cell(context, THREAD_STATE)
    with code.when(fault.get("monotonic").equals(0)), code.when(code.cell(context, CALLER).get().equals(thread(code))):
        with code.when(state.get().differs(0)):
            code.call("PyEval_RestoreThread", VOID, state.get())
            with code.when(code.builder.icmp_signed("!=", code.call("PyErr_CheckSignals", INT), INT(0))):
                fault.set(INTERRUPTED, "monotonic")
        state.set(code.call("PyEval_SaveThread", WORD))
    code.finish(fault.get("monotonic"))


def _define_grow(module: ir.Module) -> None:
    """`grow(buffer, size)` gives the first cache line of its new block, or 0. It has at least twice the old size."""
    code = _helper(module, GROW, 2)
    buffer, wanted = code.arguments
    block, size = code.cell(buffer, 0), code.cell(buffer, 1)
    larger = code.select(wanted > size.get() * 2, wanted, size.get() * 2)
    new = code.call("PyMem_RawMalloc", WORD, larger + CACHE_LINE)
    with code.when(new.equals(0)):
        code.finish(0)
    with code.when(block.get().differs(0)):
        code.call("memcpy", WORD, new + CACHE_LINE & -CACHE_LINE, block.get() + CACHE_LINE & -CACHE_LINE, size.get())
        code.call("PyMem_RawFree", VOID, block.get())
    block.set(new)
    size.set(larger)
    code.finish(new + CACHE_LINE & -CACHE_LINE)
