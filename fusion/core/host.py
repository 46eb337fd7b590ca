"""Between NumPy arrays and the flat memory that kernels address."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusion.core.dtypes import DType, HostArray, in_kernels
from fusion.core.layout import Layout, contiguous

_WRITEABLE = 0x400


def strided(memory: HostArray, layout: Layout, dtype: DType | None = None) -> HostArray:
    """The view of a C-contiguous array's memory that `layout` describes, in elements of `dtype` or of its own."""
    dtype = memory.dtype if dtype is None else dtype
    if memory.shape == layout.shape and layout == contiguous(layout.shape) and dtype == memory.dtype:
        return memory
    width = dtype.itemsize
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    return np.ndarray(layout.shape, dtype, memory, layout.offset * width, [s * width for s in layout.strides])


def is_addressable(array: HostArray) -> bool:
    """Whether kernels can read the array where it lies."""
    return array.dtype.isnative and array.flags.aligned and not any(s % array.itemsize for s in array.strides)


def layout_of(array: HostArray) -> Layout:
    """Where the elements of an addressable array lie within its `span`."""
    if array.flags.c_contiguous:
        return contiguous(array.shape)
    layout = Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))
    return layout._replace(offset=-layout.bounds()[0])


def span(array: HostArray) -> HostArray:
    """The memory of an addressable array, from its lowest element to its highest, as a C-contiguous array."""
    flags, strides, width = array.flags, array.strides, array.itemsize
    if flags.forc:
        return array if flags.c_contiguous else array.T
    reach = 0
    for extent, stride in zip(array.shape, strides, strict=True):
        reach += (extent - 1) * abs(stride)
    if min(strides) < 0:
        array = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in strides)]
    bits = array.view(in_kernels(array.dtype))  # the array interface has no name for bfloat16
    return as_strided(bits, (reach // width + 1,), (width,)).view(array.dtype)


def packed(array: HostArray) -> HostArray:
    """An addressable copy without gaps, whose axes lie in memory in the same order."""
    return array.astype(array.dtype.newbyteorder("="), order="K")


def is_writeable(array: HostArray) -> bool:
    """`flags.writeable` gives a warning for what `numpy.broadcast_arrays` made."""
    return bool(array.flags.num & _WRITEABLE)
