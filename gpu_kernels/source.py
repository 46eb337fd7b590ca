"""A `Call` is all that the runner knows of a skeleton; a `Source` builds one."""

import contextlib
import functools
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusion.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType, part_of
from fusion.core.sizes import packed_words

KERNEL_NAME = "fused"
CELL_BYTES = 8
# The least that OpenCL promises for a kernel's arguments, less room for padding between them.
_ARGUMENT_BYTES = 1024 - 16
_POINTER_BYTES = 8
_HELPER_FILES = ("helpers.cl", "limits.cl", "maths.cl", "polynomials.cl", "scatters.cl", "sorts.cl")
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


@dataclass(frozen=True, slots=True)
class Call:
    """One kernel launch on a one-dimensional grid.

    The kernel's arguments are the runner's `buffers`, in this order; then `sizes`, by value or, if `spilled`, in a
    buffer; then, if there are any, the cells `scalars` of the runner's scalar block, as one struct.
    """

    source: str
    buffers: tuple[int, ...]
    sizes: bytes
    spilled: bool
    scalars: tuple[int, ...]
    groups: int
    group_size: int
    may_exchange: bool = False  # as in its launch


def c_type(dtype: DType) -> str:
    """The type that holds a value, in memory and in a variable. float16 is held as its bits."""
    if dtype == BOOL:
        return "uchar"
    if dtype == FLOAT16:
        return "ushort"
    if dtype.kind == "c":
        return f"{c_type(part_of(dtype))}2"
    if dtype.kind == "f":
        return "float" if dtype == FLOAT32 else "double"
    return ("u" if dtype.kind == "u" else "") + _INTEGERS[dtype.itemsize]


def wrapping_type(dtype: DType) -> str:
    """The type in which integer arithmetic wraps: signed overflow is undefined, and narrow types promote to `int`."""
    return "ulong" if dtype.itemsize == 8 else "uint"


@functools.cache
def sections(file: str) -> dict[str, string.Template]:
    """The parts of a .cl file of this package, each of which starts with a line `//# name`."""
    _, *parts = re.split(r"^//# (\w+)\n", (Path(__file__).parent / file).read_text(), flags=re.MULTILINE)
    return {name: string.Template(text) for name, text in zip(parts[::2], parts[1::2], strict=True)}


class Source:
    """The text of one kernel and the values of its arguments. The type `offset` is wide enough for any address."""

    def __init__(self, wide: bool) -> None:
        self.offset_dtype = INT64 if wide else INT32
        self._lines: list[str] = []
        self._depth = 1
        self._variables = 0
        self._helpers: dict[str, str] = {}
        self._buffers: dict[int, str] = {}
        self._sizes: dict[str, int] = {}
        self._local_arrays: dict[str, tuple[str, int]] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def paste(self, template: string.Template, fields: Mapping[str, object]) -> None:
        """Write a section of a .cl file into the body."""
        for text in template.substitute(fields).strip().splitlines():
            self.line(text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def let(self, type_name: str, expression: str, stem: str = "v") -> str:
        """Declare a new variable and return its name."""
        self._variables += 1
        name = f"{stem}{self._variables}"
        self.line(f"{type_name} {name} = {expression};")
        return name

    def buffer(self, position: int) -> str:
        """The name of the runner's buffer at `position`, a pointer to bytes."""
        return self._buffers.setdefault(position, f"buffer{len(self._buffers)}")

    def size(self, name: str, value: int) -> str:
        """A run-time `offset` that is fixed once the launch is bound."""
        self._sizes[name] = value
        return f"sizes.{name}"

    def local_array(self, name: str, type_name: str, length: int) -> str:
        """An array in local memory, as long as the longest request under this name."""
        self._local_arrays[name] = (type_name, max(length, self._local_arrays.get(name, ("", 0))[1]))
        return name

    def helper(self, name: str, dtype: DType) -> str:
        """The name of a function of `_HELPER_FILES`, for this type."""
        function = f"{name}_{c_type(dtype)}"
        if function not in self._helpers:
            template = next(sections(file)[name] for file in _HELPER_FILES if name in sections(file))
            suffix = "f" if dtype == FLOAT32 else ""
            text = template.substitute(T=c_type(dtype), U=wrapping_type(dtype), f=suffix, bits=8 * dtype.itemsize)
            self._helpers[function] = self.with_helpers(text.strip(), dtype)
        return function

    def with_helpers(self, text: str, dtype: DType) -> str:
        """The text with each `@name` replaced by that helper."""
        return re.sub(r"@(\w+)", lambda match: self.helper(match[1], dtype), text)

    def divisor(self, name: str, divisor: int) -> str:
        """The sizes `name`, `name_multiplier` and `name_shift`. Returns the last two, for the helper `quotient`."""
        bits = 8 * self.offset_dtype.itemsize
        shift = (divisor - 1).bit_length()
        multiplier = (((1 << shift) - divisor) << bits) // divisor + 1
        multiplier -= (multiplier >> (bits - 1)) << bits
        self.size(name, divisor)
        return f"{self.size(f'{name}_multiplier', multiplier)}, {self.size(f'{name}_shift', shift)}"

    def divide(self, numerator: str, name: str, divisor: int) -> tuple[str, str]:
        """Variables for a quotient and its remainder, by a multiplication: GPUs have no integer divider."""
        arguments = f"{numerator}, {self.divisor(name, divisor)}"
        quotient = self.let("offset", f"{self.helper('quotient', self.offset_dtype)}({arguments})", "rest")
        return quotient, self.let("offset", f"{numerator} - {quotient} * {self.size(name, divisor)}", "cell")

    def finish(self, scalars: Sequence[int], groups: int, group_size: int) -> Call:
        """The body reads the n-th of the cells `scalars` as `scalars.cell[n]`, a `ulong`."""
        sizes = packed_words("q" if self.offset_dtype == INT64 else "i", list(self._sizes.values()))
        size_bytes = len(self._sizes) * self.offset_dtype.itemsize
        spilled = len(self._buffers) * _POINTER_BYTES + len(scalars) * CELL_BYTES + size_bytes > _ARGUMENT_BYTES
        # No `restrict`: an update in place may pass one buffer twice.
        parameters = [f"__global uchar *{name}" for name in self._buffers.values()]
        parameters.append("__constant Sizes *spilled" if spilled else "const Sizes sizes")
        head = [f"typedef {c_type(self.offset_dtype)} offset;"]
        head.append(f"typedef struct {{ offset {', '.join(self._sizes)}; }} Sizes;")
        if spilled:
            head.append("#define sizes (*spilled)")
        if scalars:
            head.append(f"typedef struct {{ ulong cell[{len(scalars)}]; }} Scalars;")
            parameters.append("const Scalars scalars")
        lines = [
            *head,
            *self._helpers.values(),
            f"__kernel __attribute__((reqd_work_group_size({group_size}, 1, 1)))",
            f"void {KERNEL_NAME}({', '.join(parameters)}) {{",
            *(f"    __local {kind} {name}[{length}];" for name, (kind, length) in self._local_arrays.items()),
            *self._lines,
            "}\n",
        ]
        text = "#pragma OPENCL FP_CONTRACT OFF\n" + "\n".join(lines)
        if "double" in text:
            text = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" + text
        return Call(text, tuple(self._buffers), sizes, spilled, tuple(scalars), groups, group_size)
