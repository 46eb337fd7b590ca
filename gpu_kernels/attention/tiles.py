"""Puts the kernel of attention together, from softmax.cl and either vector.cl or tensor.cl."""

import math
import textwrap
from dataclasses import replace

from fusion.core.dtypes import FLOAT16, FLOAT32, DType, unsigned_like
from fusion.core.kernel import ACCESSES, Launch, Weighting
from fusion.core.operations import Op
from fusion.core.products import Operand, Product, sum_dtype
from fusion.core.schedule import schedule
from fusion.gpu_kernels.attention.choice import CHUNK, FRAGMENT, PIECE, QUAD, choose_tiling, padded
from fusion.gpu_kernels.generate import needs_wide_offsets
from fusion.gpu_kernels.lanes import Scope, Values
from fusion.gpu_kernels.layouts.base import GroupLayout, Tile
from fusion.gpu_kernels.products.axes import axes_of, merged, over
from fusion.gpu_kernels.products.epilogue import define_multiply_add, reaches_of
from fusion.gpu_kernels.products.tilings import Limits
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.source import Call, Source, c_type, sections


def generate_attention(launch: Launch, limits: Limits, group_size: int) -> Call:
    return _AttentionWriter(launch, limits, group_size).call()


class _OneSum(Renderer):
    """An epilogue at one `row` and `column`, on the variable `sum`. A store that has no buffer sets `score`."""

    def __init__(self, launch: Launch, source: Source, batch: list[str]) -> None:
        super().__init__(launch, GroupLayout(((Tile(len(batch)), Tile(len(batch) + 1)),), (), 1), source)
        self._scope = Scope({(0, n): each for n, each in enumerate([*batch, "row", "column"])}, {}, {})

    def write_all(self) -> None:
        self.body(self._scope, schedule(self.launch.kernel))

    def compute(self, scope: Scope, n: int) -> Values:
        return {frozenset(): "sum"} if self.instructions[n].op == Op.PRODUCT else super().compute(scope, n)

    def write(self, scope: Scope, n: int) -> None:
        if self.launch.accesses[self.instructions[n].attribute].buffer == -1:
            self.source.line(f"scores[i][j] = {self.operands(n, frozenset())[0]};")
        else:
            super().write(scope, n)


def _numbered_after(launch: Launch, other: Launch) -> Launch:
    """With accesses and scalars whose numbers follow the other's, so that both can be in one source."""
    shifts = dict.fromkeys(ACCESSES, len(other.accesses)) | {Op.SCALAR: len(other.scalars)}
    steps = [
        step._replace(attribute=step.attribute + shifts[step.op]) if step.op in shifts else step
        for step in launch.kernel.instructions
    ]
    accesses = launch.accesses[:1] * len(other.accesses) + launch.accesses
    kernel = launch.kernel._replace(instructions=tuple(steps))
    return replace(launch, kernel=kernel, accesses=accesses, scalars=other.scalars + launch.scalars)


class _AttentionWriter:
    def __init__(self, launch: Launch, limits: Limits, group_size: int) -> None:
        assert launch.attention is not None
        self.launch, self.attention, self.is_cpu = launch, launch.attention, limits.is_cpu
        self.scores = _numbered_after(launch.attention.scores, launch)
        first, second = self.scores.product, launch.product
        assert first is not None and second is not None
        self.first, self.second, self.dtype = first, second, sum_dtype(second.left.dtype)
        self.tiling = tiling = choose_tiling(first, second, limits, group_size)
        is_wide = needs_wide_offsets(self.scores, *reaches_of(first)) or needs_wide_offsets(launch, *reaches_of(second))
        self.source = Source(is_wide)
        self.core = "tensor" if tiling.tensor else "vector"
        self.fields: dict[str, object] = {
            **tiling._asdict(),
            "group_size": tiling.group_size,
            "own_keys": tiling.keys // tiling.across,
            "own_columns": tiling.columns // tiling.across,
            "Sum": c_type(self.dtype),
            "Bits": c_type(unsigned_like(self.dtype)),
            "is_shifted": int(self.attention.weighting != Weighting.UNSHIFTED),
            "is_cleared": int(self.attention.weighting == Weighting.CLEARED),
            "widen_value": self.widening(second.right.dtype),
            "unroll": "#pragma unroll 1" if self.is_cpu else "#pragma unroll",
        }

    def call(self) -> Call:
        source, tiling, first, second = self.source, self.tiling, self.first, self.second
        (rows, keys), columns = first.shape[-2:], second.shape[-1]
        down, across = -(-rows // tiling.rows), -(-columns // tiling.columns)
        for name, size in (
            ("rows", rows),
            ("keys", keys),
            ("columns", columns),
            ("depth", first.left.layout.shape[-1]),
        ):
            source.size(name, size)
        source.helper("exchange", unsigned_like(FLOAT32))
        source.line(f"typedef {c_type(sum_dtype(first.left.dtype))} Product;")
        source.line(f"typedef {c_type(self.dtype)} Sum;")
        define_multiply_add(source, self.is_cpu)
        source.line("const uint item = get_local_id(0);")
        rest, column = source.divide("(offset)get_group_id(0)", "tiles_across", across)
        matrix, row = source.divide(rest, "tiles_down", down)
        # The last rows come first, since under a causal mask they have the most to do.
        source.line(f"const offset first_row = (sizes.tiles_down - 1 - {row}) * {tiling.rows};")
        source.line(f"const offset first_column = {column} * {tiling.columns};")
        scoring = self.place(self.scores, first, matrix, {"queries": first.left, "keys": first.right})
        finishing = self.place(self.launch, second, matrix, {"values": second.right})
        self.fields |= self.tensor_fields() if tiling.tensor else self.vector_fields()
        self.paste(self.core, "declare")
        self.paste("softmax", "start")
        if self.attention.diagonal is None:
            source.line("const offset end = sizes.keys;")
        else:
            source.size("diagonal", self.attention.diagonal)
            self.paste("softmax", "reach", search=self.text(self.core, "search"))
        self.paste(self.core, "begin")
        with source.block(f"for (offset start = 0; start < end; start += {tiling.keys})"):
            self.meet_keys(scoring)
        self.paste(self.core, "end")
        self.paste("softmax", "divide")
        with source.block(self.loop("i", "own_rows")), source.block(self.loop("j", "own_columns")):
            source.line("const offset row = first_row + ROW(i), column = first_column + COLUMN(j);")
            source.line("const Sum sum = sums[i][j] * totals[i];")
            with source.block("if (row < sizes.rows && column < sizes.columns)"):
                finishing.write_all()
        return source.finish(self.scores.scalars, math.prod(first.shape[:-2]) * down * across, tiling.group_size)

    def meet_keys(self, scoring: _OneSum) -> None:
        source, own = self.source, f"[{self.tiling.own_rows}][{self.fields['own_keys']}]"
        source.line(f"Product products{own};")
        source.line(f"Sum scores{own};")
        with source.block(self.loop("i", "own_rows")), source.block(self.loop("j", "own_keys")):
            source.line("products[i][j] = 0;")
        self.paste(self.core, "score")
        with source.block(self.loop("i", "own_rows")), source.block(self.loop("j", "own_keys")):
            source.line("const offset row = min(first_row + ROW(i), sizes.rows - 1);")
            source.line("const offset column = min(start + KEY(j), sizes.keys - 1);")
            source.line("const Product sum = products[i][j];")
            scoring.write_all()
        self.paste("softmax", "weigh")
        self.paste(self.core, "add_values")

    def loop(self, counter: str, count: str) -> str:
        """Write the pragma of a loop, and return its header."""
        self.source.line(str(self.fields["unroll"]))
        return f"for (int {counter} = 0; {counter} < {self.fields[count]}; {counter}++)"

    def place(self, launch: Launch, product: Product, matrix: str, operands: dict[str, Operand]) -> _OneSum:
        """Declare pointers to the group's matrices of these operands, and return the product's epilogue there."""
        source = self.source
        *outer, rows, columns = axes_of(launch, *(each.layout.strides for each in operands.values()))
        batch, positions = merged(outer), list[str]()
        for n in reversed(range(1, len(batch))):
            matrix, position = source.divide(matrix, f"{next(iter(operands))}_extent{n}", batch[n].extent)
            positions.insert(0, position)
        positions = [matrix, *positions][: len(batch)]
        for (name, (buffer, dtype, layout)), side in zip(operands.items(), ("left", "right"), strict=False):
            terms = [source.size(f"{name}_offset", layout.offset)]
            for n, (axis, position) in enumerate(zip(batch, positions, strict=True)):
                terms.append(f"{position} * {source.size(f'{name}_stride{n}', getattr(axis, side))}")
            pointer = f"__global const {c_type(dtype)} *"
            source.line(f"{pointer}const {name} = ({pointer}){source.buffer(buffer)} + ({' + '.join(terms)});")
            for key, stride in zip((f"{name}_stride", f"{name}_step"), layout.strides[-2:], strict=True):
                self.fields[key] = 1 if stride == 1 else source.size(key, stride)
        return _OneSum(over(launch, [*batch, rows, columns]), source, positions)

    def tensor_fields(self) -> dict[str, object]:
        source, tiling, depth = self.source, self.tiling, padded(self.first.left.layout.shape[-1], FRAGMENT)
        source.local_array("scratch", "uint4", tiling.keys * (depth + tiling.columns + 2 * PIECE) // PIECE)
        return {"depth": depth} | {name: source.helper(name, FLOAT32) for name in ("narrow", "rough_exp")}

    def vector_fields(self) -> dict[str, object]:
        source, tiling, fields = self.source, self.tiling, self.fields
        source.local_array(
            "scratch", f"{c_type(self.dtype)}4", (tiling.local_length - tiling.rows * tiling.across) // QUAD
        )
        fields |= {"chunk": CHUNK, "chunk_length": tiling.chunk_length}

        def deposit(name: str, operand: Operand, lines_first: bool, **own: object) -> str:
            line, term = (f"{name}_stride", f"{name}_step")[:: 1 if lines_first else -1]
            own |= {"line_stride": fields[line], "term_stride": fields[term], "is_along_terms": int(fields[term] == 1)}
            return self.text("vector", "deposit", 1, name=name, widen=self.widening(operand.dtype), **own)

        def multiply(product: Product, **own: object) -> str:
            element = c_type(sum_dtype(product.left.dtype))
            return self.text("vector", "multiply", 1, T=element, Quad=f"{element}4", **own)

        depths = {"done": "done", "terms": "sizes.depth"}
        of_queries = {"tile": "query_tile", "side": tiling.rows, "pitch": tiling.rows + QUAD, "first": "first_row"}
        of_keys = {"tile": "key_tile", "side": tiling.keys, "pitch": tiling.keys + QUAD, "first": "start"}
        of_values = {"tile": "value_tile", "side": tiling.columns, "pitch": tiling.columns, "first": "first_column"}
        of_values |= {"done": "start + done", "terms": "sizes.keys"}
        weights = f"weight_tile + done * {tiling.rows + QUAD}"
        return {
            "exp": source.helper("rough_exp" if self.second.left.dtype == FLOAT16 else "exact_exp", self.dtype),
            "deposit_queries": deposit("queries", self.first.left, True, lines="sizes.rows", **of_queries, **depths),
            "deposit_keys": deposit("keys", self.first.right, False, lines="sizes.keys", **of_keys, **depths),
            "deposit_values": deposit("values", self.second.right, False, lines="sizes.columns", **of_values),
            "multiply_keys": multiply(
                self.first, into="products", left="query_tile", own=fields["own_keys"], **of_keys
            ),
            "multiply_values": multiply(self.second, into="sums", left=weights, own=fields["own_columns"], **of_values),
        }

    def widening(self, dtype: DType) -> str:
        return self.source.helper("widen", FLOAT32) if dtype == FLOAT16 else ""

    def text(self, file: str, section: str, depth: int = 0, **more: object) -> str:
        text = sections(f"attention/{file}.cl")[section].substitute(self.fields | more)
        return textwrap.indent(text, "    " * depth).strip()

    def paste(self, file: str, section: str, **more: object) -> None:
        self.source.paste(sections(f"attention/{file}.cl")[section], self.fields | more)
