"""Hand-built launches for the tests of the back ends, whose accesses are read off NumPy views."""

import os

import numpy as np
import pytest

from fusion.core.dtypes import to_bits
from fusion.core.kernel import Access, Instruction, Kernel, Launch
from fusion.core.layout import Layout
from fusion.core.operations import PRIMITIVES, LoopReduction, Op
from fusion.core.products import Operand, Product, ProductKind, Window
from fusion.core.reducers import Reducer
from fusion.gpu_kernels.devices import MISSING_DRIVER_HELP, opencl_backends


def best_backend():
    if not opencl_backends():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING_DRIVER_HELP)
    return opencl_backends()[0]


def assert_same(actual, expected, label=""):
    """Bit for bit, except that any NaN equals any NaN."""
    expected = np.broadcast_to(expected, actual.shape)
    assert actual.dtype == expected.dtype, label
    np.testing.assert_array_equal(actual, expected, err_msg=label)
    if actual.dtype.kind == "f":
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all(), label


class Builder:
    """A view given for a loop has the axes of loop 0, then those of each loop down to that one, or broadcasts so."""

    def __init__(self, *extents, parents=None, last_extent=None):
        self.extents = extents
        self.parents = parents or (-1, *[0] * (len(extents) - 1))
        self.last_extent = last_extent
        self.instructions, self.accesses, self.arrays, self.cells = [], [], [], []
        self.written = set()
        self.product = None

    def emit(self, op, dtype, args=(), attribute=None, loop=0):
        loop = max([loop] + [self.instructions[arg].loop for arg in args if op != "reduce"])
        self.instructions.append(Instruction(Op[op.upper()], np.dtype(dtype), tuple(args), attribute, loop))
        return len(self.instructions) - 1

    def dtype(self, value):
        return self.instructions[value].dtype

    def op(self, name, *args, dtype=None):
        """Python floats among `args` become constants."""
        like = self.dtype([arg for arg in args if isinstance(arg, int)][-1])
        args = [arg if isinstance(arg, int) else self.constant(arg, like) for arg in args]
        return self.emit(name, dtype or (bool if PRIMITIVES[name].compares else like), args)

    def constant(self, value, dtype):
        return self.emit("constant", dtype, attribute=to_bits(value, np.dtype(dtype)))

    def scalar(self, value):
        self.cells.append(value.tobytes().ljust(8, b"\xff"))
        return self.emit("scalar", value.dtype, attribute=len(self.cells) - 1)

    def locate(self, view):
        """The buffer that holds a view, and its offset there."""
        base = view.base if isinstance(view.base, np.ndarray) else view
        if not any(base is array for array in self.arrays):
            assert base.flags.c_contiguous
            self.arrays.append(base)
        buffer = next(n for n, array in enumerate(self.arrays) if array is base)
        return buffer, (view.ctypes.data - base.ctypes.data) // view.itemsize

    def access(self, view, loop):
        chain = [loop]
        while chain[0]:
            chain.insert(0, self.parents[chain[0]])
        spread = np.broadcast_to(view, sum((self.extents[n] for n in chain), ()))
        steps = iter(stride // view.itemsize for stride in spread.strides)
        strides = tuple(tuple(next(steps) if n in chain else 0 for _ in axes) for n, axes in enumerate(self.extents))
        self.accesses.append(Access(*self.locate(view), strides))
        return len(self.accesses) - 1

    def load(self, view, loop=0):
        return self.emit("load", view.dtype, attribute=self.access(view, loop), loop=loop)

    def index(self, strides, loop=0, offset=0, dtype=np.int64):
        self.accesses.append(Access(-1, offset, strides))
        return self.emit("index", dtype, attribute=len(self.accesses) - 1, loop=loop)

    def pick(self, op, table, position):
        """A `gather` or a `lookup` from a one-dimensional table."""
        return self.emit(op, table.dtype, [position], self.access(table[:1], 0))

    def reduce(self, reducer, loop, *args):
        return self.emit(
            "reduce", self.dtype(args[-1]), args, LoopReduction(Reducer(reducer), loop), self.parents[loop]
        )

    def multiply(self, op, left, right, window=None, zero_points=()):
        """The product of two views."""
        operands = []
        for view in (left, right):
            buffer, offset = self.locate(view)
            strides = tuple(stride // view.itemsize for stride in view.strides)
            operands.append(Operand(buffer, view.dtype, Layout(view.shape, strides, offset)))
        self.product = Product(ProductKind(op), self.extents[0], *operands, window or Window())
        dtype = np.int32 if zero_points else np.promote_types(left.dtype, np.float32)
        return self.emit("product", dtype, zero_points, self.product.kind)

    def store(self, view, value, loop=0, op="store"):
        self.emit(op, view.dtype, [value], self.access(view, loop), loop)
        self.written.add(self.accesses[-1].buffer)
        return view

    def result(self, value):
        return self.store(np.zeros(self.extents[0], self.dtype(value)), value)

    def launch(self):
        kernel = Kernel(tuple(self.instructions), self.parents)
        cells = tuple(range(len(self.cells)))
        return Launch(kernel, self.extents, tuple(self.accesses), cells, self.last_extent, self.product)

    def run(self):
        """Run on the best device, and bring back every array that was written."""
        backend = best_backend()
        if "float64" in backend.info.lacks and any(each.dtype == np.float64 for each in self.instructions):
            pytest.skip("the device lacks float64")
        buffers = [backend.upload(array) for array in self.arrays]
        backend.bind([self.launch()])(b"".join(self.cells), *buffers)
        for n in self.written:
            backend.download(buffers[n], self.arrays[n])
