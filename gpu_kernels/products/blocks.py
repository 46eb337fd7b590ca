"""The parts of a tiled matmul that turn codes in blocks into float32, on their way into local memory."""

import textwrap
from typing import Any

from fusion.core.products import Blocks
from fusion.gpu_kernels.accesses import extract, wide_type
from fusion.gpu_kernels.source import Source, c_type, sections


def declare_blocks(source: Source, blocks: Blocks) -> None:
    """The pointers `scales` and `zeros`, and the offset `blocks` into both."""
    for name, operand in (("scales", blocks.scales), ("zeros", blocks.zeros)):
        pointer = f"__global const {c_type(operand.dtype)} *"
        source.line(f"{pointer}{name} = ({pointer}){source.buffer(operand.buffer)};")
    source.line(f"offset blocks = {source.size('blocks_offset', blocks.scales.layout.offset)};")
    source.size("block_pitch", blocks.scales.layout.strides[-2])
    source.divisor("block_size", blocks.size)


def block_fields(source: Source, blocks: Blocks, fields: dict[str, Any], along_depth: bool) -> dict[str, object]:
    """What differs among the `fields` of the right operand. A piece along the depth has one scale and zero point."""
    dtype, width, is_halved = blocks.zeros.dtype, fields["width"], blocks.per_byte == 2
    spread, together = (1, min(blocks.per_byte, width)) if along_depth else (width, 1)

    def term(n: int) -> str:
        code = extract("piece", n // together, dtype, width // together)
        if is_halved:
            half = n % 2 if together == 2 else f"({fields['piece_depth']}) % 2"
            code = f"(as_{c_type(dtype)}((uchar)((uint){code} << (4 - 4 * ({half})))) >> 4)"
        return f"(Sum)({code} - right_zeros[n][{n % spread}]) * right_scales[n][{n % spread}]"

    piece = wide_type(dtype, width // together)
    own: dict[str, object] = {
        "Piece": piece,
        "padding": f"({piece})(0)",
        "term": "(k >> 1)" if is_halved else "k",
        "held": ", ".join(map(term, range(width))),
    }
    more = {"spread": spread, "quotient": source.helper("quotient", source.offset_dtype)}
    for name in ("declare_blocks", "fetch_blocks"):
        own[name] = textwrap.indent(sections("products/tiled.cl")[name].substitute(fields | more), "    ").strip()
    return own
