"""The `fusion` command."""

import argparse
import sys
from collections.abc import Sequence

import fusion
from fusion._run.devices import opencl
from fusion.core import cache
from fusion.core.backend import DeviceInfo
from fusion.onnx._command import run_model

_CONSEQUENCES = {
    "float64": "such work runs on the CPU, or is an error if this device is named",
    "correctly rounded division": "float32 / and sqrt may differ from NumPy's in the last bits",
    "subnormals": "the tiniest float32 values are taken for zero",
}


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _describe(device: DeviceInfo) -> str:
    lines = [f"{device.name:<10}{device.model}", f"{device.type.upper()}, {_size(device.memory)}, {device.vendor}"]
    if device.unusable:
        lines += f"unusable: {device.unusable}".splitlines()
    else:
        lines += [f"lacks {feature}: {_CONSEQUENCES[feature]}" for feature in device.lacks]
        if has := [feature for feature in _CONSEQUENCES if feature not in device.lacks]:
            lines.append(f"has {', '.join(has)}")
    return f"\n{'':<10}".join(lines)


def _show_devices() -> None:
    found = fusion.devices()
    print(*map(_describe, found), sep="\n")
    if not any(device.type == "gpu" for device in found):
        missing = "No OpenCL GPU" if len(found) > 1 else "No OpenCL device"
        print(f"\n{missing} was found. The CPU works without one.\n{opencl().advice}")


def _usage() -> str:
    sizes = [status.st_size for _, status in cache.entries()]
    return f"{len(sizes):,} kernel{'s' * (len(sizes) != 1)}, {_size(sum(sizes))}"


def _show_cache() -> None:
    limit = _size(cache.size_limit())
    print(f"folder  {cache.folder()} (FUSION_CACHE_DIR)\nholds   {_usage()}\nlimit   {limit} (FUSION_CACHE_BYTES)")


def _clear_cache() -> None:
    before = _usage()
    cache.clear()
    if cache.entries():
        raise OSError(f"could not remove {_usage()} from {cache.folder()}")
    print(f"removed {before} from {cache.folder()}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="fusion", description=fusion.__doc__)
    parser.add_argument("--version", action="version", version=f"fusion {fusion.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("devices", help="list the devices and their abilities")
    of_cache = commands.add_parser("cache", help="show or clear the disk cache of compiled kernels")
    of_cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    of_run = commands.add_parser("run", help="run an ONNX model, and show its outputs, its time and its kernels")
    of_run.add_argument("model")
    of_run.add_argument("inputs", nargs="*", metavar="[NAME=]FILE.npy", help="in the model's order; others are made up")
    of_run.add_argument("--device")
    of_run.add_argument(
        "--size", action="append", default=[], metavar="NAME=N", help="an extent that the model leaves open"
    )
    options = parser.parse_args(arguments)
    try:
        if options.command == "devices":
            _show_devices()
        elif options.command == "run":
            run_model(options.model, options.inputs, options.size, options.device)
        elif options.action == "clear":
            _clear_cache()
        else:
            _show_cache()
    except (fusion.FusionError, OSError, ValueError, TypeError, IndexError, ModuleNotFoundError) as error:
        print(f"fusion: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
