"""Depthwise convolutions. An item takes a few neighbouring channels of a short column of pixels."""

import math

from fusion.core.kernel import Launch
from fusion.core.products import Product, ProductKind
from fusion.gpu_kernels.lanes import Scope
from fusion.gpu_kernels.layouts.base import Tile, most_lanes
from fusion.gpu_kernels.products.epilogue import Epilogue, describe_window
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.source import Call, sections

# 3x3 on 64x112x112x32 float32, on an H200: 66 us with 4 or 8 pixels and 80 with 2; 70 if the taps are not unrolled.
_PIXELS = 4
# The same in float16: 47 us with 8 channels, 56 with 4.
_CHANNELS, _NARROW_CHANNELS = 4, 8
_GROUP_SIZE = 128
# An item holds this many rows of the image at most, so that its pixels can share them.
_MOST_ROWS = 16
_MOST_UNROLLED_TAPS = 9


def is_depthwise(product: Product) -> bool:
    """A convolution with a group for each channel is one too, with its weights in another order."""
    return product.kind == ProductKind.DEPTHWISE or (
        product.kind == ProductKind.CONV and product.window.groups == product.left.layout.shape[3] > 1
    )


def generate_depthwise(launch: Launch, product: Product, limits: Limits, group_size: int) -> Call:
    images, height, width, outputs = product.shape
    left, right, window = product.left, product.right, product.window
    taps_down, taps_across = (
        right.layout.shape[:2] if product.kind == ProductKind.DEPTHWISE else right.layout.shape[1:3]
    )
    multiplier = outputs // left.layout.shape[3]
    most = _NARROW_CHANNELS if left.dtype.itemsize < 4 else _CHANNELS
    channels = math.gcd(most, outputs, left.layout.offset)
    if multiplier > 1 or channels < _CHANNELS:
        channels = 1
    has_wide_weights = product.kind == ProductKind.DEPTHWISE and right.layout.offset % channels == 0
    pixels = max(1, min(_PIXELS, most_lanes(launch, limits.is_cpu) // channels))
    shared_rows = (pixels - 1) * window.stride[0] + (taps_down - 1) * window.dilation[0] + 1
    is_shared = shared_rows <= _MOST_ROWS and not limits.is_cpu
    is_unrolled = is_shared and taps_down * taps_across <= _MOST_UNROLLED_TAPS

    epilogue = Epilogue(launch, product, Tile(1, pixels), Tile(3, channels))
    source = epilogue.source
    group_size = min(group_size, _GROUP_SIZE)
    cells = {"channel": outputs // channels, "x": width, "y": -(-height // pixels)}
    count = images * math.prod(cells.values())
    epilogue.begin(product, limits.is_cpu)
    source.line(f"const offset place = (offset)get_group_id(0) * {group_size} + item;")
    source.line(f"if (place >= {source.size('count', count)}) return;")
    rest = "place"
    for (name, extent), step in zip(cells.items(), (channels, 1, pixels), strict=True):
        rest, cell = source.divide(rest, f"{name}_cells", extent)
        source.line(f"const offset {name} = {cell} * {step};")
    source.line(f"const offset image = {rest};")
    describe_window(source, product)
    tap_stride, channel_stride = (outputs, 1) if product.kind == ProductKind.DEPTHWISE else (1, taps_down * taps_across)
    source.size("tap_stride", tap_stride)
    fields: dict[str, object] = {
        "pixels": pixels,
        "channels": channels,
        "input": "channel" if multiplier == 1 else source.divide("channel", "multiplier", multiplier)[0],
        "channel_stride": 1 if channel_stride == 1 else source.size("channel_stride", channel_stride),
        "asymmetric": int(epilogue.asymmetric),
        "unroll": "#pragma unroll" if is_unrolled else "#pragma unroll 1",
        "taps_down": taps_down if is_shared else source.size("taps_down", taps_down),
        "taps_across": taps_across if is_unrolled else source.size("taps_across", taps_across),
        "taps_at_once": taps_down if is_shared else 1,
        "rows": shared_rows if is_shared else pixels,
        "row_step": 1 if is_shared else "sizes.stride_y",
        "rows_per_pixel": window.stride[0] if is_shared else 1,
        "rows_per_tap": window.dilation[0] if is_shared else 0,
    }
    for name, operand, own in (("left", left, channels), ("right", right, channels if has_wide_weights else 1)):
        fields |= {f"{name}_{key}": value for key, value in epilogue.piece_fields(name, operand, own).items()}
    source.paste(sections("products/depthwise.cl")["sums"], fields)
    starts = {(0, axis): name for axis, name in enumerate(("image", "y", "x", "channel"))}
    epilogue.finish(
        Scope(starts, {}, {(0, 1): f"{source.size('result_height', height)} - y"}),
        lambda down, across: f"sums[{down}][{across}]",
        lambda down, across: f"left_sums[{down}][{across}]",
    )
    return source.finish(launch.scalars, -(-count // group_size), group_size)
