"""Quantized and plain arrays in a safetensors file.

A `QArray` named `w` is the tensors `w.codes`, `w.scale` and `w.zero_point`, and `QParams` are the last two. The rest is
JSON under the key "fusion" of the file's metadata: the version, an entry for each name, and a CRC-32 of each tensor.
"""

import json
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.bfloat16 import bfloat16
from fusion._array.operands import is_foreign
from fusion._array.qarray import QArray
from fusion._array.transfer import asarray
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import HostArray, is_bfloat16
from fusion.quant.parameters import QParams

_KEY, _VERSION = "fusion", 1
_SETTINGS = ("axis", "rounding", "block_size", "bits")


def save_safetensors(path: str | os.PathLike[str], values: Mapping[str, Any]) -> None:
    """Write named `QArray`s, `QParams` and plain arrays to one file. If that fails, an earlier file stays as it was."""
    library = _safetensors()
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError("the values to save must be a dict whose keys are strings")
    tensors: dict[str, HostArray] = {}
    entries = {}
    for name, value in values.items():
        entries[name], parts = _parts(name, value)
        for key, part in parts.items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"the name {key!r} is taken: a QArray w is saved as w.codes, w.scale and w.zero_point")
            on_host = np.asarray(part)
            tensors[key] = on_host.astype(on_host.dtype.newbyteorder("<"), order="C", copy=False)
    checksums = {key: _checksum(tensor) for key, tensor in tensors.items()}
    description = {"version": _VERSION, "entries": entries, "checksums": checksums, "checksum": _digest(entries)}
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(f".{secrets.token_hex(8)}.safetensors")
    try:
        unfinished.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        mode = (target if target.exists() else unfinished).stat().st_mode
        library.numpy.save_file(tensors, unfinished, {_KEY: json.dumps(description)})
        unfinished.chmod(mode)
        unfinished.replace(target)
    except library.SafetensorError as error:
        raise OSError(f"{os.fspath(path)} could not be written: {error}") from None
    finally:
        unfinished.unlink(missing_ok=True)


def load_safetensors(path: str | os.PathLike[str], *, device: str | DeviceInfo | None = None) -> dict[str, Any]:
    """What `save_safetensors` wrote, or the arrays of any other safetensors file. With `device`, they are put there.

    A file that is damaged, or that a newer version wrote, is a `ValueError`.
    """
    library, shown = _safetensors(), os.fspath(path)
    Path(path).open("rb").close()  # for Python's own error, if it cannot be read
    try:
        with library.safe_open(shown, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16(f"{shown} holds")  # by which NumPy comes to know the name
            tensors = {name: file.get_tensor(name) for name in names}
    except library.SafetensorError as error:
        raise ValueError(f"{shown} is damaged, or is no safetensors file: {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{shown} holds a dtype that NumPy lacks: {error}") from None
    values = _assembled(shown, metadata[_KEY], tensors) if _KEY in metadata else tensors
    return values if device is None else {name: _moved(value, device) for name, value in values.items()}


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise ImportError("saving and loading need the safetensors package: pip install safetensors") from None
    return safetensors


def _parts(name: str, value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entry of a value, and its tensors."""
    if type(value) is QArray:
        entry, parts = _parts(name, value.params)
        return entry | {"kind": "QArray"}, parts | {f"{name}.codes": value.packed}
    if type(value) is QParams:
        entry = {"kind": "QParams"} | {key: getattr(value, key) for key in _SETTINGS}
        return entry, {f"{name}.scale": value.scale, f"{name}.zero_point": np.asarray(value.zero_point, value.dtype)}
    if is_foreign(value) or not isinstance(value, np.ndarray | np.generic | Array):
        raise TypeError(f"{name!r} is a {type(value).__name__}, but only arrays, QArrays and QParams can be saved")
    if (value.dtype.kind not in "biufc" and not is_bfloat16(value.dtype)) or value.dtype.itemsize > 8:
        raise TypeError(f"{name!r} has dtype {value.dtype}, which a safetensors file cannot hold")
    return {"kind": "array"}, {name: value}


def _checksum(tensor: HostArray) -> int:
    form = f"{tensor.dtype.name} {tensor.shape}".encode()
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data, zlib.crc32(form))


def _digest(entries: Any) -> int:
    return zlib.crc32(json.dumps(entries).encode())


def _assembled(path: str, text: str, tensors: dict[str, HostArray]) -> dict[str, Any]:
    try:
        description = json.loads(text)
        if (version := description["version"]) <= _VERSION:
            entries, checksums = description["entries"], description["checksums"]
            if description["checksum"] != _digest(entries) or checksums.keys() != tensors.keys():
                raise ValueError("its list of contents has been changed")
            for key, tensor in tensors.items():
                if checksums[key] != _checksum(tensor):
                    raise ValueError(f"{key!r} does not match its checksum")
            return {name: _value(name, entry, tensors) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}") from None
    raise ValueError(f"{path} has version {version} of the format, and this fusion reads {_VERSION}: upgrade fusion")


def _value(name: str, entry: dict[str, Any], tensors: dict[str, HostArray]) -> Any:
    if entry["kind"] == "array":
        return tensors[name]
    scale, zero_point = tensors[f"{name}.scale"], tensors[f"{name}.zero_point"]
    params = QParams(scale, zero_point, zero_point.dtype, **{key: entry[key] for key in _SETTINGS})
    if entry["kind"] == "QParams":
        return params
    return (QArray.from_packed if params.bits == 4 else QArray)(tensors[f"{name}.codes"], params)


def _moved(value: Any, device: str | DeviceInfo) -> Any:
    if type(value) is QParams:
        return value
    return value.to_device(device) if type(value) is QArray else asarray(value, device=device)
