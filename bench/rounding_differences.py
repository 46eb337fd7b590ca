"""Counts the int8 codes, or pairs of codes, for which ONNX Runtime and LiteRT differ from our results.

python -m bench.rounding_differences
"""

import numpy as np

from bench.test_quantized import CALIBRATED, CASES, LEAKY, ours
from tests.quantized_peers import litert, onnx_runtime
from tests.quantized_reference import every_code, every_pair


def main():
    print("| Case | Inputs | ONNX Runtime | LiteRT |\n|---|---|---|---|")
    for case, (parameters, steps) in {"leaky_relu": (CALIBRATED[:1], [LEAKY]), **CASES}.items():
        inputs = every_pair(*parameters) if len(parameters) == 2 else [every_code(*parameters)]
        codes = ours(steps)(*inputs).codes.astype(int)
        distances = [np.abs(peer(inputs, steps)() - codes) for peer in (onnx_runtime, litert)]
        cells = [f"{np.count_nonzero(each):,}" + f", by up to {each.max()}" * int(each.any()) for each in distances]
        print(f"| {case} | {codes.size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
