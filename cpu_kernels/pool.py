"""The native thread pool.

A job is a range of chunks, dealt out in equal runs to one slot per thread, so that a thread meets the same part of an
array in every call. A thread claims chunks from its own slot and then from the others'. The caller is thread 0 and
waits only for chunks that were claimed, never for a worker to wake. A second caller meanwhile runs its job alone.

Workers hold no Python state, so exit does not wait for them. They start when a job first needs them.
"""

import ctypes
import operator
import os
import sys

from llvmlite import ir

from fusion.core.first_use import once
from fusion.cpu_kernels.code import INT, POINTER, VOID, WORD, WORD_BYTES, Code, Word, WordCell, raw
from fusion.cpu_kernels.target import Target

_MOST_THREADS = 1024
# Words that different threads write lie two cache lines apart, since lines are fetched in pairs.
_SPACING = 16
# The pool's words.
_LIMIT, _BUSY, _WORKERS = range(3)
_KERNEL, _PARAMETERS, _BUFFERS, _SCALARS, _ITEMS, _GRAIN, _THREADS = range(_SPACING, _SPACING + 7)
_PENDING = 2 * _SPACING
_SLOTS = 3 * _SPACING
# A slot's words. A run has its next chunk in the low half and its end in the high half; a ticket counts the jobs.
_RUN, _TICKET, _ASLEEP, _LOCK, _POOL, _NUMBER = range(6)
_HALF = 32
_POOL_WORDS = _SLOTS + _MOST_THREADS * _SPACING

# A waiting thread yields its core about once a microsecond, and an idle worker sleeps after about a millisecond.
_PAUSES_PER_YIELD = 64
_PAUSES_BEFORE_SLEEP = 512 * _PAUSES_PER_YIELD
_PAUSES_PER_IDLE = 8 * _PAUSES_BEFORE_SLEEP
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
UNSIGNED_LONG = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))  # 32 bits on Windows

PYTHON_FUNCTIONS = (
    "PyThread_start_new_thread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
)

_state = (ctypes.c_int64 * _POOL_WORDS)()
# Workers read this until the process ends, which is after modules are torn down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_state))


def set_num_threads(count: int) -> None:
    """Use at most `count` threads, the caller's included, in each CPU kernel."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {type(count).__name__}")
    if count < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    _state[_LIMIT] = min(operator.index(count), _MOST_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses."""
    if not _state[_LIMIT]:
        default = min(default_num_threads(), _MOST_THREADS)
        _state[_LIMIT] = _state[_LIMIT] or default  # another thread may have set it meanwhile
    return int(_state[_LIMIT])


def default_num_threads() -> int:
    """FUSION_NUM_THREADS, or else the cores that this process may use, but no more than OMP_NUM_THREADS."""
    if text := os.environ.get("FUSION_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"FUSION_NUM_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # OpenMP takes a list, one number for each level of nesting. A value that it would ignore is ignored here.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, int(outermost)) if outermost.isdecimal() and int(outermost) > 0 else cores


@once
def pool_address() -> int:
    """The first argument of the function that `define_dispatch` writes."""
    get_num_threads()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_workers)
    return ctypes.addressof(_state)


def _forget_workers() -> None:
    limit = _state[_LIMIT]
    ctypes.memset(_state, 0, ctypes.sizeof(_state))
    _state[_LIMIT] = limit


def define_dispatch(module: ir.Module, target: Target) -> ir.Function:
    """Write `dispatch(pool, kernel, parameters, buffers, scalars, items, grain, threads, idle)`, all of them words.

    It covers `range(items)` by calls of `kernel(parameters, buffers, scalars, begin, end)`, in chunks of `grain`
    items on at most `threads` threads. While it waits it calls `idle(buffers)` now and then, unless that is 0.
    """
    work = _define_work(module)
    worker = _define_worker(module, target, work)
    code = Code(module, "dispatch", VOID, [WORD] * 9)
    pool, kernel, parameters, buffers, scalars, items, grain, wanted, idle = code.arguments
    busy = code.cell(pool, _BUSY)
    wanted = wanted.at_most(code.cell(pool, _LIMIT).get("monotonic"))
    with code.when(wanted > 1), code.when(busy.update("xchg", 1).equals(0)):
        threads = _start_workers(code, pool, wanted - 1, worker) + 1
        for field, value in enumerate((kernel, parameters, buffers, scalars, items, grain), _KERNEL):
            code.cell(pool, field).set(value)
        _deal(code, pool, items.divided_up(grain), threads)
        code.call(work, VOID, pool, 0)
        pauses = code.variable(0)
        with code.forever() as finished:
            code.leave(finished, code.cell(pool, _PENDING).get("acquire").equals(0))
            _pause(code, target, pauses)
            with code.when(idle.differs(0)), code.when((pauses.get() % _PAUSES_PER_IDLE).equals(0)):
                code.call(idle, WORD, buffers)
        busy.set(0, "release")
        code.finish()
    code.call(kernel, VOID, parameters, buffers, scalars, 0, items)
    code.finish()
    return code.function


def _slot(pool: Word, number: Word) -> Word:
    return pool + (number * _SPACING + _SLOTS) * WORD_BYTES


def _start_workers(code: Code, pool: Word, wanted: Word, worker: ir.Function) -> Word:
    """Gives how many of the wanted workers there are, which is fewer if the system refuses a thread."""
    workers = code.cell(pool, _WORKERS)
    with code.forever() as enough:
        code.leave(enough, workers.get() >= wanted)
        number = workers.get() + 1
        slot = _slot(pool, number)
        lock = code.cell(slot, _LOCK)
        with code.when(lock.get().equals(0)):
            lock.set(code.call("PyThread_allocate_lock", WORD))
            code.leave(enough, lock.get().equals(0))
            code.call("PyThread_acquire_lock", INT, lock.get(), INT(1))
        code.cell(slot, _POOL).set(pool)
        code.cell(slot, _NUMBER).set(number)
        identity = code.call("PyThread_start_new_thread", UNSIGNED_LONG, code.address(worker), slot)
        code.leave(enough, code.builder.icmp_signed("==", raw(identity), UNSIGNED_LONG(-1)))
        workers.set(number)
    return workers.get().at_most(wanted)


def _deal(code: Code, pool: Word, chunks: Word, threads: Word) -> None:
    code.cell(pool, _THREADS).set(threads, "monotonic")
    code.cell(pool, _PENDING).set(chunks, "monotonic")
    with code.loop(0, threads) as number:
        slot = _slot(pool, number)
        first, end = chunks * number // threads, chunks * (number + 1) // threads
        code.cell(slot, _RUN).set((end << _HALF) + first, "release")
        ticket = code.cell(slot, _TICKET)
        ticket.set(ticket.get("monotonic") + 1, "release")
    # Either a worker sees its new ticket before it sleeps, or it is seen here to be asleep.
    code.builder.fence("seq_cst")
    with code.loop(1, threads) as number:
        slot = _slot(pool, number)
        asleep = code.cell(slot, _ASLEEP)
        with code.when(asleep.get("monotonic").differs(0)), code.when(asleep.update("xchg", 0).differs(0)):
            code.call("PyThread_release_lock", VOID, code.cell(slot, _LOCK).get())


def _define_work(module: ir.Module) -> ir.Function:
    """`work(pool, number)` runs chunks until none is left to claim.

    A late worker may find the job finished, or the next one begun. So it reads the job only while it holds a chunk
    that is still counted as pending.
    """
    code = Code(module, "work", VOID, [WORD, WORD])
    pool, number = code.arguments
    pending = code.cell(pool, _PENDING)
    threads = code.cell(pool, _THREADS).get("monotonic")
    with code.loop(0, threads) as distance:
        run = code.cell(_slot(pool, (number + distance) % threads), _RUN)
        done = code.variable(0)
        with code.forever() as empty:
            seen = run.get("monotonic")
            code.leave(empty, seen & (1 << _HALF) - 1 >= seen >> _HALF)
            claimed = run.update("add", 1)
            chunk = claimed & (1 << _HALF) - 1
            code.leave(empty, chunk >= claimed >> _HALF)
            kernel, parameters, buffers, scalars, items, grain = (
                code.cell(pool, field).get() for field in range(_KERNEL, _THREADS)
            )
            code.call(kernel, VOID, parameters, buffers, scalars, chunk * grain, ((chunk + 1) * grain).at_most(items))
            done.set(done.get() + 1)
        with code.when(done.get() > 0), code.when(pending.update("sub", done.get()).equals(done.get())):
            code.finish()
    code.finish()
    return code.function


def _define_worker(module: ir.Module, target: Target, work: ir.Function) -> ir.Function:
    code = Code(module, "worker", VOID, [POINTER])
    (slot,) = code.arguments
    ticket, asleep = code.cell(slot, _TICKET), code.cell(slot, _ASLEEP)
    with code.forever():
        served = ticket.get("acquire")
        code.call(work, VOID, code.cell(slot, _POOL).get(), code.cell(slot, _NUMBER).get())
        pauses = code.variable(0)
        with code.forever() as called:
            code.leave(called, ticket.get("acquire").differs(served))
            _pause(code, target, pauses)
            with code.when(pauses.get() >= _PAUSES_BEFORE_SLEEP):
                asleep.update("xchg", 1)
                with code.when(ticket.get("seq_cst").differs(served)):
                    # If the caller cleared the flag first it also releases the lock, which must then be taken.
                    code.leave(called, asleep.update("xchg", 0).differs(0))
                code.call("PyThread_acquire_lock", INT, code.cell(slot, _LOCK).get(), INT(1))
                pauses.set(0)
    code.builder.unreachable()
    return code.function


def _pause(code: Code, target: Target, pauses: WordCell) -> None:
    if target.is_x86:
        code.call("llvm.x86.sse2.pause", VOID)
    elif target.is_arm:
        code.call("llvm.aarch64.isb", VOID, INT(15))
    pauses.set(pauses.get() + 1)
    with code.when((pauses.get() % _PAUSES_PER_YIELD).equals(0)):
        code.call(_YIELD, INT)
