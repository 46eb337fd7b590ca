"""Whether a region pays. It is decided by sizes and counts, never by a clock, so that every run gives the same bits.

The times are in nanoseconds, and were measured on one core of a Zen 5 with float64 data in the second cache.
"""

from fusion._jit.tape import HostCall, Tape
from fusion.core.layout import is_dense
from fusion.core.sizes import most, today

NUMPY_VIEW = 100  # also an operation on single numbers
NUMPY_UFUNC = 350
NUMPY_FUNCTION = 1200  # a reduction, or a function that is written in Python
NUMPY_ELEMENT = 0.3

VISIT = 600  # a split function asks one of its sites what to do
ENTRY = 800  # a split function is called
SEARCH = 2000  # for a replay other than the most recent
PIECE = 40  # what a piece that runs as written takes longer in a split function
GUARD = 35  # one line of a replay
_PLAN, _BUFFER, _LAUNCH, _FAULTS = 300, 120, 80, 900
_KERNEL_ELEMENT = 0.2
# These two were measured as multiples of `NUMPY_UFUNC`, on a Skylake.
_SPAN = 5000  # the memory under a view with gaps is found
_PAIR = 200  # an array that is written to is checked not to overlap another
_MOST_PAIRS = 12  # for each array: beyond that they are sorted by address
# A region's kernels take a tenth of a second to compile, so within a split function it must gain at least this much.
LEAST_GAIN = 1000
# A library has many functions, and a call reaches dozens. One is split only if its arrays have this many elements.
LEAST_GAIN_IN_LIBRARY, FEWEST_IN_LIBRARY = 20_000, 1 << 12
COLD = 6  # how much longer a visit takes there, since each runs once, after large arrays have emptied the caches
LIBRARY_STATEMENT = 400  # of its Python, which a replay does not run
# A loop runs as written for the rest of a call, once its visits have cost this much more than its regions gained.
MOST_LOSS = 20_000

RECORDING, RECORDING_PER_OPERATION, TRIAL_ELEMENT = 300_000, 100_000, 10
SPLITTING, COMPILING = 700_000, 80_000_000  # a piece, and a kernel
MOST_EFFORT_IN_LIBRARIES = 9e8  # in one call, and in all recordings that have not yet paid


def replay_time(tape: Tape, guards: int) -> tuple[float, int]:
    """All but the time inside calls on the host, which NumPy would spend too; and its growth, as for `gain`."""
    elements = 0
    time = float(guards * GUARD) + _PAIR * min(len(tape.written), _MOST_PAIRS) * (len(tape.inputs) - 1)
    time += _SPAN * sum(each.form == "span" and not is_dense(each.layout) for each in tape.inputs.values())
    for step in tape.steps:
        if isinstance(step, HostCall):
            time += GUARD * (len(step.lines) + len(step.operands))
            continue
        plan = step.work.plan
        time += _PLAN + _BUFFER * (len(plan.allocations) + len(step.inputs) / 4) + _LAUNCH * len(plan.steps)
        time += _FAULTS * bool(plan.faults)
        for launch in (each.launch for each in plan.steps):
            loops = range(len(launch.extents) if launch.product is None else 1)
            elements += most(*map(launch.iterations, loops))
    return time + _KERNEL_ELEMENT * today(elements), elements - today(elements)


def gain(numpy_time: float, numpy_growth: int, tape: Tape, guards: int) -> float:
    """What a replay saves. A growth is how many elements more than today are worked on, if sizes vary."""
    time, growth = replay_time(tape, guards)
    tenths = round(10 * NUMPY_ELEMENT) * numpy_growth - round(10 * _KERNEL_ELEMENT) * growth
    return (tenths + round(10 * (numpy_time - time))) // 10


def least_gain_in_library(largest: int, kernels: int) -> float:
    """A single pass over an array is as quick in NumPy, and a library makes many that only check their input."""
    return LEAST_GAIN_IN_LIBRARY * kernels + _KERNEL_ELEMENT * largest
