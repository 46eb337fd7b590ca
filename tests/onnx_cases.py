"""ONNX's own node tests, on those whose inputs and outputs are plain numeric tensors.

`python -m tests.onnx_cases [DEVICE [PATTERN]]` runs them all, and says how many pass, are refused and are wrong.
"""

import collections
import functools
import re
import sys
import warnings

import numpy as np

import fusion as fx
import fusion.onnx
from fusion.core.dtypes import is_storable

# What these expect is the draw of one generator, which the standard does not prescribe.
RANDOM = ("test_bernoulli",)


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and is_storable(value.dtype)


@functools.cache
def cases():
    """By name: the model's bytes, the inputs, the outputs and the tolerances."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return {
        case.name: (case.model.SerializeToString(), *case.data_sets[0], case.rtol, case.atol)
        for case in found
        if all(is_plain(value) for values in case.data_sets[0] for value in values)
    }


def check(name, case, device):
    """Gives why it is refused, or None."""
    model, inputs, expected, rtol, atol = case
    try:
        session = fx.onnx.InferenceSession(model, device)
        feeds = dict(zip((each.name for each in session.get_inputs()), inputs, strict=True))
        outputs = session.run(None, feeds)
    except fx.UnsupportedError as error:
        return str(error).rpartition(": ")[2]
    if "small_l" in name and "expanded" in name:
        # These expect a small logarithm of a graph that takes `log(1 + tiny)`, so ONNX's own evaluator decides.
        from onnx.reference import ReferenceEvaluator

        expected = ReferenceEvaluator(model).run(None, feeds)
    for got, wanted in zip(outputs, map(np.asarray, expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        )
        if name.startswith(RANDOM):
            assert set(got.flat) <= {0, 1}
        elif wanted.dtype.kind == "V":  # as ONNX's own runner compares bfloat16
            np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), max(rtol, 2**-6), atol)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol, atol)
        else:
            np.testing.assert_array_equal(got, wanted)
    return None


def main(device="cpu", pattern=""):
    counts, refusals = collections.Counter(), collections.Counter()
    for name, case in cases().items():
        if re.search(pattern, name):
            try:
                refusal = check(name, case, device)
            except Exception as error:
                counts["wrong"] += 1
                print(name, repr(" ".join(str(error).split())[:240]), *getattr(error, "__notes__", ()), flush=True)
            else:
                counts["refused" if refusal else "pass"] += 1
                refusals.update([refusal] if refusal else [])
    print(dict(refusals), dict(counts), f"{counts['pass'] / counts.total():.1%} pass", sep="\n")
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
