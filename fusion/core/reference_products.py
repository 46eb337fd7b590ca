"""The sums of a `Product`, by NumPy."""

import numpy as np

from fusion.core.dtypes import FLOAT32, FLOAT64, INT64, HostArray
from fusion.core.host import strided
from fusion.core.products import Product, ProductKind


def sums(product: Product, memories: list[HostArray], zero_points: list[HostArray]) -> HostArray:
    """`memories` are those of its operands. A zero point has one element, or one for each sum."""
    left, right, *blocks = (strided(each, own.layout) for each, own in zip(memories, product.operands, strict=True))
    dtype = INT64 if zero_points else FLOAT64 if left.dtype == FLOAT64 else FLOAT32
    if product.blocks and product.blocks.per_byte == 2:
        right = np.stack([right << 4 >> 4, right >> 4], -2).reshape(*right.shape[:-2], -1, right.shape[-1])
    left, right = left.astype(dtype), right.astype(dtype)
    if product.blocks:
        scales, zeros = (each.repeat(product.blocks.size, -2) for each in blocks)
        right = (right - zeros) * scales
    if zero_points:
        left_zero, right_zero = zero_points[0][0], zero_points[1][: product.shape[-1]]
        left -= left_zero
        right -= right_zero.reshape(-1, 1, 1, 1) if product.kind == ProductKind.CONV else right_zero
    if product.kind == ProductKind.MATMUL:
        return np.asarray(left @ right)
    if product.kind == ProductKind.DEPTHWISE:
        return _convolve(product, left, right.transpose(2, 0, 1)[..., None], groups=left.shape[3])
    return _convolve(product, left, right, product.window.groups)


def _convolve(product: Product, images: HostArray, weights: HostArray, groups: int) -> HostArray:
    window = product.window
    count, height, width, channels = product.shape
    top, left = window.padding
    rows, columns = np.arange(height) * window.stride[0], np.arange(width) * window.stride[1]
    bottom = rows[-1] + (weights.shape[1] - 1) * window.dilation[0] + 1 - top - images.shape[1]
    right = columns[-1] + (weights.shape[2] - 1) * window.dilation[1] + 1 - left - images.shape[2]
    padded = np.pad(images, ((0, 0), (top, max(bottom, 0)), (left, max(right, 0)), (0, 0)))
    total = np.zeros((groups, count * height * width, channels // groups), images.dtype)
    for i, j in np.ndindex(*weights.shape[1:3]):
        pixels = padded[:, rows[:, None] + i * window.dilation[0], columns + j * window.dilation[1]]
        taps = weights[:, i, j].reshape(groups, channels // groups, -1)
        total += pixels.reshape(total.shape[1], groups, -1).swapaxes(0, 1) @ taps.mT
    return total.swapaxes(0, 1).reshape(product.shape)
