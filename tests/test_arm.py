"""Reads the machine code that kernels have on Arm, which any processor can compile."""

import re

import numpy as np
import pytest
import scipy.special

import fusion as fx
from fusion.cpu_kernels import backend, compiler, stages
from fusion.cpu_kernels.target import host_target, parse_target

TRIPLE = "aarch64-unknown-linux-gnu"
FIRST = parse_target(TRIPLE, "cortex-a72", "+neon")
NEOVERSE = parse_target(TRIPLE, "neoverse-n1", "+neon,+dotprod")
TO = fx.QParams(0.03)
# Float arithmetic on a single number, or a move of one lane.
SCALAR_WORK = re.compile(r"^(f(?!mov)\w+|[su]cvtf) [hsdwx]\d|^ld1 .*\}\[|^mov v\d+\.\w\[")


@pytest.fixture
def assembly(monkeypatch):
    """Gives the lines of the kernels of a call."""

    def of(function, *args, target=NEOVERSE):
        kernels = fx.jit(function, device="cpu", strict=True).explain(*args).kernels
        with monkeypatch.context() as patch:
            patch.setattr(backend, "host_target", lambda: target)
            patch.setattr(backend, "build", lambda variant, _: compiler.assembly(stages.build(variant, target), target))
            return [" ".join(line.split()) for kernel in kernels for line in kernel.source.splitlines()]

    return of


def fullest_block(lines, instruction):
    """Of the runs of lines between labels, the one that has the most of an instruction."""
    blocks = [block.splitlines() for block in re.split(r"(?m)^\S+:.*$", "\n".join(lines))]
    return max(blocks, key=lambda block: count(block, instruction))


def count(lines, instruction):
    return sum(line.startswith(f"{instruction} v") for line in lines)


def spills(lines):
    return [line for line in lines if re.match(r"(ld|st)\w+ [qd]\d.*\[(sp|x29)", line)]


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def codes(*shape, dtype="int8"):
    return fx.QArray(ones(*shape, dtype=dtype), fx.QParams(0.1, 0, dtype))


def test_a_table_of_bytes_stays_in_registers(assembly):
    loop = fullest_block(assembly(lambda x: fx.sigmoid(x, to=TO), codes(1 << 16)), "tbl")
    assert count(loop, "tbx") == 3 * count(loop, "tbl") > 0
    assert not spills(loop) and not count(loop, "mov")


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (lambda x, w: fx.matmul(x, w, to=TO), codes(64, 64), codes(64, 64)),
        (lambda x, w: fx.conv2d(x, w), codes(1, 9, 9, 16, dtype="uint8"), codes(16, 3, 3, 16)),
        (lambda x, w: x.astype(np.int32) @ w.astype(np.int32), ones(64, 64, dtype="b"), ones(64, 64, dtype="B")),
    ],
)
def test_products_of_bytes_use_dot_products_where_there_are_any(assembly, function, left, right):
    loop = fullest_block(assembly(function, left, right), "sdot")
    assert count(loop, "sdot") >= 24 and not spills(loop)


def test_products_of_bytes_stay_in_vectors_without_dot_products(assembly):
    lines = assembly(lambda x, w: x @ w, codes(64, 64), codes(64, 64), target=FIRST)
    assert count(lines, "mla") >= 24 and not count(lines, "sdot")


def test_depthwise_convolutions_multiply_narrow_lanes(assembly):
    lines = assembly(lambda x, w: fx.depthwise_conv2d(x, w), codes(1, 9, 9, 16), codes(3, 3, 16))
    assert sum(count(lines, name) for name in ("smull", "smlal")) == 9 and not count(lines, "mla")


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_tiles_of_floats_fill_the_registers(assembly, dtype):
    loop = fullest_block(assembly(lambda x, w: x @ w, ones(64, 64, dtype=dtype), ones(64, 64, dtype=dtype)), "fmla")
    assert count(loop, "fmla") >= 24 and not spills(loop)


@pytest.mark.parametrize("target", [FIRST, NEOVERSE], ids=lambda target: target.cpu)
def test_float16_is_converted_by_instructions(assembly, target):
    x = ones(1 << 16, dtype=np.float16)
    lines = assembly(lambda x, y: (x * y.astype(np.float32) + 1).astype(np.float16), x, x.copy(), target=target)
    assert count(lines, "fcvtl") and count(lines, "fcvtn")
    assert not [line for line in lines if SCALAR_WORK.match(line) or line.startswith("bl ")]


def test_a_maximum_is_one_instruction(assembly):
    lines = assembly(lambda x, y: np.maximum(x, y), ones(1 << 16), ones(1 << 16))
    assert count(lines, "fmax") and not count(lines, "fcmgt")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x) + np.expm1(x) + np.tanh(x) + np.cosh(x) + scipy.special.expit(x),
        lambda x: np.log(x) + np.log1p(x) + np.arcsinh(x) + np.cbrt(x) + np.floor(np.sqrt(x)),
        lambda x: np.arcsin(x) + np.arctan(x) + scipy.special.erf(x) + np.hypot(x, x + 1),
        lambda x: np.sin(x) + np.tan(x),
    ],
    ids=["exponential", "logarithmic", "inverse", "periodic"],
)
def test_maths_stays_in_vectors(assembly, function, dtype):
    """Only huge angles go to the C library, through a function that takes the lanes one by one."""
    lines = assembly(function, ones(1 << 16, dtype=dtype))
    kernel = lines[lines.index("kernel:") :]
    kernel = kernel[: next(n for n, line in enumerate(kernel) if line.startswith(".Lfunc_end"))]
    assert count(kernel, "fmla")
    assert not [line for line in kernel if SCALAR_WORK.match(line)]
    assert {line.split(".")[1] for line in kernel if line.startswith("bl ")} <= {"sin", "tan"}


def test_the_host_has_dot_products_if_numpy_finds_them():
    assert host_target().has("dotprod") == bool(np._core._multiarray_umath.__cpu_features__.get("ASIMDDP"))
