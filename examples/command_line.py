"""What the examples share: `--device`, and a run of a jitted function beside its undecorated self."""

import argparse
import copy
import time

import numpy as np

import fusion as fx


def main(function, make_arguments, size):
    """Explain `function` on `make_arguments(rng, size)`, and compare it with NumPy."""
    parser = argparse.ArgumentParser(description=function.__doc__)
    parser.add_argument("--device", default="auto", help="cpu, gpu, opencl or opencl:N")
    parser.add_argument("--size", type=int, default=size, help="the size of the input (default: %(default)s)")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be positive")
    try:
        with fx.use_device(options.device):
            _compare(function, make_arguments(np.random.default_rng(0), options.size))
    except fx.FusionError as error:
        parser.error(str(error))


def _compare(function, arguments):
    print(function.explain(*arguments))
    pairs = zip(outcome(function, arguments), outcome(function.__wrapped__, arguments), strict=True)
    differences = [np.abs(np.subtract(ours, theirs, dtype=np.float64)) for ours, theirs in pairs]
    print(f"largest difference from NumPy: {max(np.nanmax(each, initial=0) for each in differences):.3g}")
    for name, timed in (("NumPy", function.__wrapped__), ("fusion", function)):
        print(f"{name:>6}: {min(_seconds(timed, arguments) for _ in range(5)) * 1e3:.2f} ms")


def outcome(function, arguments):
    """The arrays that a call returns, and then its array arguments as it leaves them. It works on copies."""
    arguments = copy.deepcopy(arguments)
    returned = function(*arguments)
    values = (*(returned if isinstance(returned, tuple) else (returned,)), *arguments)
    return [value for value in values if isinstance(value, np.ndarray | np.generic)]


def _seconds(function, arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
