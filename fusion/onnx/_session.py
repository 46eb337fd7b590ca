"""A loaded model, with the interface of ONNX Runtime's session."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._jit.explanation import Explanation
from fusion._run.devices import checked_name, choose, use_device
from fusion.core.backend import DeviceInfo
from fusion.core.collecting import uncollected
from fusion.core.dtypes import HostArray
from fusion.core.tracebacks import trimming
from fusion.onnx._constants import Constants
from fusion.onnx._graph import NodeArg as NodeArg
from fusion.onnx._stages import Report, Stages


class InferenceSession:
    """An ONNX model, from a file or from its bytes, ready to run on a device; by default, where `jit` would.

    A model that needs what is not supported raises `UnsupportedError`, which names all of it. A damaged one raises
    `ValueError`. Several threads may run one session at once.
    """

    @trimming
    def __init__(self, path_or_bytes: str | os.PathLike[str] | bytes, device: str | DeviceInfo | None = None) -> None:
        from fusion.onnx._loading import load  # which imports onnx

        if not isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview):
            kind = type(path_or_bytes).__name__
            raise TypeError(f"a model is a path or bytes, such as model.SerializeToString(), not a {kind}")
        self.device = choose(None if device is None else checked_name(device), []).backend.info.name
        self._name = os.path.basename(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else "model"
        self._graph = graph = uncollected(load, path_or_bytes)
        with use_device("cpu"):
            constants = uncollected(Constants, graph, self.device)
        graph.constants.clear()
        self._stages = functools.lru_cache(maxsize=16)(functools.partial(Stages, graph, constants))
        self._all = tuple(each.name for each in graph.outputs)
        uncollected(self._stages, self._all)

    def get_inputs(self) -> list[NodeArg]:
        """What must be fed, each with its `name`, `type` and `shape`."""
        return list(self._graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Likewise, what a run gives."""
        return list(self._graph.outputs)

    @trimming
    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[HostArray]:
        """These outputs, or with None all of them, as new NumPy arrays. A feed is an array of the input's dtype."""
        return self._run(output_names, input_feed, None)

    @trimming
    def explain(self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None) -> Explanation:
        """The kernels of a run on these feeds. The model is run, since its data may decide later shapes."""
        report: dict[Any, Explanation] = {}
        self._run(output_names, input_feed, report)
        parts = list(report.values())
        kernels, fallbacks = [x for part in parts for x in part.kernels], [x for part in parts for x in part.fallbacks]
        notes = [f"it runs as {len(parts)} regions, between which Python looks at data"] * (len(parts) > 1)
        return Explanation(self._name, kernels, fallbacks, None, tuple(notes))

    def _run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], report: Report) -> list[HostArray]:
        if isinstance(output_names, str | Mapping):
            raise TypeError("run() takes a list of output names or None, and then the feeds")
        names = tuple(output_names or self._all)
        if unknown := [name for name in names if name not in self._all]:
            raise ValueError(f"the model has no output {unknown[0]!r}; its outputs are {', '.join(self._all)}")
        with use_device(self.device):
            outputs = self._stages(names)(self._checked(feeds), report)
            return [np.array(each, order="C") for each in outputs]

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self._graph.inputs
        if not isinstance(feeds, Mapping):
            raise TypeError(f"the feeds are a dict from the inputs' names to arrays, not a {type(feeds).__name__}")
        if len(feeds) != len(inputs) or not all(each.name in feeds for each in inputs):
            names = [each.name for each in inputs]
            faults = [f"there is no input {name!r}" for name in feeds if name not in names]
            faults += [f"the input {name!r} is missing" for name in names if name not in feeds]
            raise ValueError(f"{', and '.join(faults)}; the model's inputs are {', '.join(names)}")
        return {each.name: _fed(each, feeds[each.name]) for each in inputs}


def _fed(wanted: NodeArg, given: Any) -> Any:
    value = given if isinstance(given, Array) else np.asarray(given)
    if type(given) in (list, tuple, bool, int, float) and wanted.dtype is not None:
        value = np.asarray(given, wanted.dtype) if value.dtype.kind in _CONVERTED[wanted.dtype.kind] else value
    if wanted.dtype is not None and value.dtype != wanted.dtype:
        raise TypeError(f"the input {wanted.name!r} must have the dtype {wanted.dtype}, not {value.dtype}")
    if wanted.shape is not None:
        pairs = zip(wanted.shape, value.shape, strict=False)
        if len(wanted.shape) != value.ndim or any(type(each) is int and each != extent for each, extent in pairs):
            raise ValueError(f"the input {wanted.name!r} must have the shape {wanted.shape}, not {list(value.shape)}")
    return value


# The kinds of Python's numbers that an input of each kind takes.
_CONVERTED = {"b": "b", "i": "bi", "u": "biu", "f": "biuf", "V": "biuf"}
