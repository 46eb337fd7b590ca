"""The part of a tiled product that walks the depth, where four warps drive Hopper's tensor cores together."""

from typing import Any

from fusion.core.dtypes import FLOAT16, INT8
from fusion.core.products import Product
from fusion.gpu_kernels.hopper import LOCAL_BYTES, MARK
from fusion.gpu_kernels.products.tilings import Tiling
from fusion.gpu_kernels.source import Source, c_type, sections

Fields = dict[str, Any]


def declare_scratch(source: Source, size: int) -> None:
    source.paste(sections("products/warpgroups.cl")["declare"], {"mark": MARK, "size": size})


def walk_in_warpgroups(
    source: Source, product: Product, tiling: Tiling, fields: Fields, left: Fields, right: Fields
) -> None:
    """`fields` are those of tiled.cl's tensor sections, and `left` and `right` those of each operand."""
    is_half = product.left.dtype == FLOAT16
    # A group that has its unit to itself lets one step's products go on while it waits for the next step's tiles.
    lag = int(2 * tiling.local_bytes(product.left.dtype.itemsize) > LOCAL_BYTES)
    ahead = tiling.stages - 1 - lag
    fields = fields | _instruction_fields(product, tiling, left["is_turned"], right["is_turned"])
    fields |= {"mark": MARK, "stages": tiling.stages, "copies_under_way": ahead - 1, "products_under_way": lag}

    def paste(section: str, **more: object) -> None:
        source.paste(sections("products/warpgroups.cl")[section], fields | more)

    def copy(start: str, stage: str) -> None:
        with source.block(f"if ({start} < sizes.depth)"):
            paste("copy", **left, start=start, stage=stage, pads_with_zeros=int(is_half))
            paste("copy", **right, start=start, stage=stage, pads_with_zeros=1)
        source.line('ORDER("cp.async.commit_group");')

    paste("start")
    source.line("#pragma unroll 1")
    with source.block(f"for (offset early = 0; early < {ahead}; early++)"):
        copy(f"early * {tiling.depth}", "early")
    source.line("#pragma unroll 1")
    with source.block(f"for (offset start = 0; start < sizes.depth; start += {tiling.depth})"):
        paste("multiply")
        copy(f"start + {ahead * tiling.depth}", f"(stage + {ahead}) % {tiling.stages}")
        if not is_half:
            paste("add_lines")
        paste("advance")
    paste("end")
    if not is_half:
        paste("take_off_zero_points")


def _instruction_fields(product: Product, tiling: Tiling, left_is_turned: int, right_is_turned: int) -> Fields:
    dtypes, count = (product.left.dtype, product.right.dtype), tiling.columns // 2
    if dtypes[0] == FLOAT16:
        kinds, register, options = "k16.f32.f16.f16", "f", f", 1, 1, {left_is_turned}, {right_is_turned}"
    else:
        kinds, register, options = "k32.s32." + ".".join("s8" if each == INT8 else "u8" for each in dtypes), "r", ""
    sums = ", ".join(f"%{n}" for n in range(count))
    return {
        "whole_instruction": f"m64n{tiling.columns}{kinds} {{{sums}}}, %{count}, %{count + 1}, 1{options}",
        "own_sums": ", ".join(f'"+{register}"(sums[0][{n // 4}][{n % 4}])' for n in range(count)),
        "Left": c_type(dtypes[0]),
        "Right": c_type(dtypes[1]),
        "left_is_turned": left_is_turned,
        "right_is_turned": right_is_turned,
        "left_raised": 128 * (dtypes[0] == INT8),
        "right_raised": 128 * (dtypes[1] == INT8),
    }
