"""Matrix products through tiles in local memory. A convolution is one whose left rows are windows of the image."""

import math
import textwrap
from typing import NamedTuple

from fusion.core.dtypes import FLOAT16, FLOAT32, INT8
from fusion.core.kernel import Launch
from fusion.core.products import Operand, Product, ProductKind
from fusion.gpu_kernels.lanes import Scope
from fusion.gpu_kernels.layouts.base import VECTOR_BYTES, Tile, floor_power, most_lanes
from fusion.gpu_kernels.products.axes import Axis, axes_of, merged, over
from fusion.gpu_kernels.products.blocks import block_fields, declare_blocks
from fusion.gpu_kernels.products.epilogue import Epilogue, describe_window
from fusion.gpu_kernels.products.tilings import FRAGMENT_BYTES, TENSOR_MARGIN_BYTES, Limits, Problem, choose_tiling
from fusion.gpu_kernels.products.warpgroups import declare_scratch, walk_in_warpgroups
from fusion.gpu_kernels.source import Call, c_type, sections

# Neighbours that an item fetches at once, and the side of the patch that it finishes at once.
_QUAD = 4
# Groups take the tiles in strips of up to this many rows, so that those at work share both operands in the cache.
_STRIP = 16


class _Matrix(NamedTuple):
    """An operand as `side` rows or columns of the result by the depth.

    It is fetched `along_depth` or along the side, in pieces whose width must divide `grain`.
    """

    operand: Operand
    side: int
    side_stride: int
    depth_stride: int
    along_depth: bool
    grain: int


class _Form(NamedTuple):
    """A product as a batch of matrices. The rows of a convolution may need several axes for its epilogue."""

    batch: list[Axis]
    rows: list[Axis]
    columns: Axis
    depth: int
    left: _Matrix
    right: _Matrix


def generate_tiled(launch: Launch, product: Product, limits: Limits, group_size: int) -> Call:
    return _TiledWriter(launch, product, limits, group_size).call()


def _matmul_form(launch: Launch, product: Product) -> _Form:
    *left_strides, left_step = product.left.layout.strides
    *right_strides, right_step, column_stride = product.right.layout.strides
    of_blocks = [(*product.blocks.scales.layout.strides[:-2], 0, 1)] if product.blocks else []
    *outer, rows, columns = axes_of(launch, (*left_strides, 0), (*right_strides, 0, column_stride), *of_blocks)
    *batch, last = merged([*outer, rows])
    if last.right:
        batch.append(last)  # single rows, each with a right operand of its own
    else:
        rows = last
    depth = product.left.layout.shape[-1]
    left = _strided(product.left, [axis.left for axis in batch], (rows.extent, rows.left), (depth, left_step))
    right_batch = [axis.right for axis in batch]
    right_depth = product.right.layout.shape[-2], right_step
    right = _strided(product.right, right_batch, (columns.extent, column_stride), right_depth)
    if product.blocks and right.along_depth:  # a piece lies within one block
        right = right._replace(grain=math.gcd(right.grain * product.blocks.per_byte, product.blocks.size))
    return _Form(batch, [rows], columns, depth, left, right)


def _conv_form(launch: Launch, product: Product) -> _Form:
    *pixels, channels = axes_of(launch)
    groups, inputs = product.window.groups, product.right.layout.shape[-1]
    outputs, depth = channels.extent // groups, math.prod(product.right.layout.shape[1:])
    group = Axis(groups, tuple(stride * outputs for stride in channels.strides), inputs, outputs * depth)
    count = math.prod(axis.extent for axis in pixels)
    left = _Matrix(product.left, count, 0, 1, True, math.gcd(inputs, product.left.layout.offset))
    right = _strided(product.right, [], (outputs, depth), (depth, 1))
    return _Form([group] if groups > 1 else [], merged(pixels), channels._replace(extent=outputs), depth, left, right)


def _strided(operand: Operand, batch_strides: list[int], side: tuple[int, int], depth: tuple[int, int]) -> _Matrix:
    """`side` and `depth` are each an extent and a stride."""
    along_depth = depth[1] == 1 or abs(depth[1]) < abs(side[1])
    (extent, stride), (_, other_stride) = (depth, side) if along_depth else (side, depth)
    grain = math.gcd(operand.layout.offset, extent, other_stride, *batch_strides) if stride == 1 else 1
    return _Matrix(operand, side[0], side[1], depth[1], along_depth, grain)


class _TiledWriter:
    def __init__(self, launch: Launch, product: Product, limits: Limits, group_size: int) -> None:
        self.product = product
        self.form = form = (_matmul_form if product.kind == ProductKind.MATMUL else _conv_form)(launch, product)
        self.is_cpu = limits.is_cpu
        dtype = product.left.dtype
        is_wide = all(matrix.grain * dtype.itemsize % VECTOR_BYTES == 0 for matrix in (form.left, form.right))
        problem = Problem(
            math.prod(axis.extent for axis in form.batch),
            form.left.side,
            form.right.side,
            form.depth,
            dtype.itemsize,
            aligned=is_wide,
            along_depth=form.left.along_depth and form.right.along_depth,
        )
        self.tiling = tiling = choose_tiling(problem, limits, group_size)
        self.held_itemsize = tiling.held_itemsize(dtype.itemsize)
        self.band = tiling.band(self.held_itemsize)
        self.patch_rows = 1
        if len(form.rows) == 1 and not limits.is_cpu:
            share = self.band * tiling.columns // tiling.group_size
            self.patch_rows = min(_QUAD, floor_power(min(share, most_lanes(launch, is_cpu=False)) // _QUAD))
        axes = [*form.batch, *form.rows, form.columns]
        patch = Tile(len(axes) - 2, self.patch_rows), Tile(len(axes) - 1, _QUAD)
        self.epilogue = Epilogue(over(launch, axes), product, *patch)
        self.source = self.epilogue.source
        self.starts: dict[tuple[int, int], str] = {}
        self.fields = self.shared_fields()

    def call(self) -> Call:
        source, tiling = self.source, self.tiling
        core = "tensor" if tiling.tensor else "vector"
        unit = f"{self.epilogue.sum_type}{tiling.run}"
        unit_bytes = tiling.run * max(self.held_itemsize, 4)
        if tiling.warpgroups:
            declare_scratch(source, tiling.local_bytes(self.held_itemsize))
        else:
            source.local_array("scratch", unit, -(-tiling.local_bytes(self.held_itemsize) // unit_bytes))
        self.epilogue.begin(self.product, self.is_cpu)
        if self.product.blocks:
            declare_blocks(source, self.product.blocks)
        groups = self.place_group()
        operands = self.operand_fields("left"), self.operand_fields("right")
        for fields in operands:
            self.paste("declare", fields)
        self.fields |= self.core_fields(*operands)
        self.paste(f"{core}_start")
        if tiling.warpgroups:
            walk_in_warpgroups(source, self.product, tiling, self.fields, *operands)
        else:
            self.walk(core, *operands)
        source.line("__local Sum *const finished = (__local Sum *)scratch;")
        source.line("#pragma unroll 1")
        with source.block(f"for (uint band = 0; band < {tiling.rows}; band += {self.band})"):
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
            self.paste(f"{core}_hand_over")
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
            self.finish_band()
        return source.finish(self.epilogue.launch.scalars, groups, tiling.group_size)

    def walk(self, core: str, *operands: dict[str, object]) -> None:
        source, tiling = self.source, self.tiling
        for fields in operands:
            self.paste("fetch", fields, start="0")
        with source.block(f"for (offset start = 0; start < sizes.depth; start += {tiling.depth})"):
            for fields in operands:
                self.paste("deposit", fields)
            source.line("barrier(CLK_LOCAL_MEM_FENCE);")
            for fields in operands:
                self.paste("fetch", fields, start=f"start + {tiling.depth}")
            self.paste(f"{core}_multiply")
            source.line("stage ^= 1;" if tiling.stages == 2 else "barrier(CLK_LOCAL_MEM_FENCE);")

    def paste(self, section: str, fields: dict[str, object] | None = None, **more: object) -> None:
        self.source.paste(sections("products/tiled.cl")[section], self.fields | (fields or {}) | more)

    def shared_fields(self) -> dict[str, object]:
        tiling = self.tiling
        across = tiling.columns // tiling.own_columns
        return {
            **{name: getattr(tiling, name) for name in ("rows", "columns", "depth", "own_rows", "own_columns")},
            **{name: getattr(tiling, name) for name in ("slices", "run", "group_size")},
            "Run": f"{self.epilogue.sum_type}{tiling.run}",
            "Quad": f"{self.epilogue.sum_type}4",
            "Pair": f"{self.epilogue.sum_type}2",
            "down": tiling.rows // tiling.own_rows,
            "across": across,
            "abreast": min(across, 8),
            "runs": tiling.own_columns // tiling.run,
            "band": self.band,
            "pitch": tiling.columns + tiling.margin,
            "patch_rows": self.patch_rows,
            "stage_length": tiling.stage_bytes(self.held_itemsize) // self.held_itemsize,
            "asymmetric": int(self.epilogue.asymmetric),
            # A CPU gains nothing from unrolling these loops, and takes several times as long to compile them.
            "unroll": "#pragma unroll 1" if self.is_cpu else "#pragma unroll",
        }

    def place_group(self) -> int:
        """Find the group's tile, and return the number of groups."""
        source, form, tiling = self.source, self.form, self.tiling
        down, across = -(-form.left.side // tiling.rows), -(-form.right.side // tiling.columns)
        source.size("depth", form.depth)
        height = next(n for n in range(_STRIP, 0, -1) if down % n == 0)
        rest, within = source.divide("(offset)get_group_id(0)", "strip_height", height)
        rest, column = source.divide(rest, "tiles_across", across)
        rest, strip = source.divide(rest, "strips", down // height)
        row = f"({strip} * sizes.strip_height + {within})"
        source.line(f"const offset left_first = {row} * {tiling.rows}, right_first = {column} * {tiling.columns};")
        for n, position in self.split(rest, form.batch, 0).items():
            for name in ("left", "right", "blocks")[: 3 if self.product.blocks else 2]:
                source.line(f"{name} += {position} * {source.size(f'{name}_stride{n}', getattr(form.batch[n], name))};")
            self.starts[0, n] = position
        return down * across * math.prod(axis.extent for axis in form.batch)

    def split(self, place: str, axes: list[Axis], first: int) -> dict[int, str]:
        """The position along each of some axes, numbered from `first`, given their joint number."""
        positions = {}
        for n in reversed(range(len(axes))):
            if n:
                place, positions[first + n] = self.source.divide(place, f"extent{first + n}", axes[n].extent)
            else:
                positions[first] = place
        return positions

    def operand_fields(self, name: str) -> dict[str, object]:
        source, tiling = self.source, self.tiling
        matrix: _Matrix = getattr(self.form, name)
        dtype = matrix.operand.dtype
        side = tiling.rows if name == "left" else tiling.columns
        widest = VECTOR_BYTES // dtype.itemsize if tiling.tensor else _QUAD
        width = widest if matrix.grain % widest == 0 else 1
        # Tensor cores read 16-bit tiles either way round, but 8-bit ones only along the depth.
        held_along_depth = tiling.tensor and (matrix.along_depth or dtype != FLOAT16)
        side_step, depth_step = 1, side + tiling.margin
        if held_along_depth:
            side_step, depth_step = tiling.depth + TENSOR_MARGIN_BYTES // dtype.itemsize, 1
        # Neighbouring items take neighbouring pieces, unless their bytes would then all land in one bank.
        side_width, depth_width = (1, width) if matrix.along_depth else (width, 1)
        if matrix.along_depth or (held_along_depth and width > 1):
            side_number, depth_number = (f"number {symbol} {tiling.depth // depth_width}" for symbol in "/%")
        else:
            side_number, depth_number = (f"number {symbol} {side // side_width}" for symbol in "%/")
        pieces = side * tiling.depth // width
        fields = self.epilogue.piece_fields(name, matrix.operand, width)
        fields |= {
            "Held": c_type(dtype) if tiling.tensor else "Sum",
            "tile_start": 0 if name == "left" else tiling.tile_length(tiling.rows, self.held_itemsize),
            "count": -(-pieces // tiling.group_size),
            "has_piece": "true" if pieces >= tiling.group_size else f"item < {pieces}",
            "piece_side": f"{side_number} * {side_width}",
            "piece_depth": f"{depth_number} * {depth_width}",
            "last": source.size(f"{name}_last", matrix.side - side_width),
            "is_turned": int(not held_along_depth),
            "side_step": side_step,
            "depth_step": depth_step,
            "element_step": depth_step if matrix.along_depth else side_step,
            "held": fields["elements" if tiling.tensor else "terms"],
        }
        if name == "left" and self.product.kind == ProductKind.CONV:
            addressing = "window"
            self.describe_conv()
        else:
            addressing = "strided"
            for key, stride in (("side_stride", matrix.side_stride), ("depth_stride", matrix.depth_stride)):
                fields[key] = 1 if stride == 1 else source.size(f"{name}_{key}", stride)
        fields |= {"term": "k", "declare_blocks": "", "fetch_blocks": ""}
        if name == "right" and self.product.blocks:
            fields |= block_fields(source, self.product.blocks, self.fields | fields, matrix.along_depth)
        is_whole = width > 1 and fields["element_step"] == 1
        keep = "keep_apart" if not is_whole else "keep_piece" if tiling.tensor else "keep_quad"
        for hole, section in (("place", f"{addressing}_place"), ("locate", f"{addressing}_locate"), ("keep", keep)):
            text = sections("products/tiled.cl")[section].substitute(self.fields | fields)
            fields[hole] = textwrap.indent(text, "    ").strip()
        return fields

    def describe_conv(self) -> None:
        source, (_, height, width, _) = self.source, self.product.shape
        _, _, taps_across, inputs = self.product.right.layout.shape
        describe_window(source, self.product)
        divisors = {"result_height": height, "result_width": width, "taps_across": taps_across, "inputs": inputs}
        for name, divisor in divisors.items():
            source.divisor(name, divisor)
        self.fields["quotient"] = source.helper("quotient", source.offset_dtype)

    def core_fields(self, left: dict[str, object], right: dict[str, object]) -> dict[str, object]:
        fields = {f"{own['name']}_{key}": own[key] for own in (left, right) for key in ("side_step", "depth_step")}
        if self.tiling.tensor:
            dtypes = self.product.left.dtype, self.product.right.dtype
            is_half = dtypes[0] == FLOAT16
            integers = ".".join("s8" if dtype == INT8 else "u8" for dtype in dtypes)
            fields |= {
                "fragment_depth": FRAGMENT_BYTES // self.held_itemsize,
                "instruction": "m16n8k16.row.col.f32.f16.f16.f32"
                if is_half
                else f"m16n8k32.row.col.s32.{integers}.s32",
                "register": "f" if is_half else "r",
                "quantized": int(not is_half),
                "widen": self.source.helper("widen", FLOAT32) if is_half else "(Sum)",
            }
        return fields

    def finish_band(self) -> None:
        source, form, tiling = self.source, self.form, self.tiling
        patches = self.band // self.patch_rows * (tiling.columns // _QUAD)
        source.line("#pragma unroll 1")
        with source.block(f"for (uint patch = item; patch < {patches}; patch += {tiling.group_size})"):
            source.size("rows", form.left.side)
            source.size("columns", form.right.side)
            self.paste("patch")
            last = len(form.batch) + len(form.rows)
            starts = self.starts | {(0, n): at for n, at in self.split("row", form.rows, len(form.batch)).items()}
            remaining = {(0, last - 1): "sizes.rows - row"}
            if form.right.side % _QUAD:
                remaining[0, last] = "sizes.columns - column"
            self.epilogue.finish(
                Scope(starts | {(0, last): "column"}, {}, remaining),
                lambda down, across: f"totals[{down}].s{across}",
                lambda down, _: f"left_totals[{down}]",
            )
