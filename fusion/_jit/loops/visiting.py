"""The replays of a site at which a loop may begin as machine code."""

from typing import Any

import numpy as np

from fusion._array.trace import Fallback
from fusion._jit import costs
from fusion._jit.explanation import Report
from fusion._jit.loops import thresholds
from fusion._jit.loops.calling import NativeLoop
from fusion._jit.loops.recording import RecordedLoop
from fusion._jit.loops.report import LoopReport
from fusion._jit.sites import Variant
from fusion._jit.splitting import Piece
from fusion._run.devices import cpu


def refusal_of(recorded: RecordedLoop) -> Fallback | None:
    """Why a loop that would gain cannot be compiled."""
    obstacle = recorded.tracer.obstacle
    return None if obstacle is None or recorded.tracer.is_needless else obstacle.fallback


def variant_of(recorded: RecordedLoop, loop: Piece, otherwise: Any, report: Report | None) -> Variant:
    """A replay that gives `otherwise`, with what the attempt has cost as its gain, has changed nothing."""
    tracer, script = recorded.tracer, recorded.tracer.script
    guards = costs.GUARD * len(script.lines)
    cost = costs.RECORDING + costs.RECORDING_PER_OPERATION * tracer.builder.values
    otherwise = otherwise._replace(gain=-guards)
    if recorded.nest is None or recorded.backend is None:
        return Variant(script.function([f"return {script.name(otherwise)}"]), otherwise, cost, 0)
    if report is not None:
        lines, parallel = (tuple(sorted(set(each))) for each in (tracer.lines, tracer.independent.values()))
        sizes = (
            sum(np.size(x.today) * x.view.dtype.itemsize for x in each)
            for each in (tracer.inputs.arrays, recorded.written)
        )
        report.loops.setdefault(loop, LoopReport(recorded.nest, recorded.backend, lines, parallel, *sizes))
        recorded = recorded._replace(backend=cpu())
    native = NativeLoop(recorded, loop, otherwise, thresholds.CALL_TIME + guards)
    gain = tracer.prover.today(tracer.sweeps.operations) * thresholds.OPERATION_TIME
    return Variant(script.function([f"return {script.call(native, *native.arguments)}"]), otherwise, cost, gain)
