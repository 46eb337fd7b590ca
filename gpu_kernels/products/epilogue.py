"""Writes what follows a product, and the types and conversions that all its skeletons share."""

from collections.abc import Callable

from fusion.core.dtypes import FLOAT16, FLOAT32, DType
from fusion.core.kernel import Launch, needed_for
from fusion.core.products import UPPER_HALVES, Operand, Product, ProductKind
from fusion.core.schedule import schedule
from fusion.gpu_kernels.accesses import extract, pack, wide_type
from fusion.gpu_kernels.generate import needs_wide_offsets
from fusion.gpu_kernels.lanes import Lane, Scope, Values, lanes_of
from fusion.gpu_kernels.layouts.base import GroupLayout, Tile
from fusion.gpu_kernels.render import Renderer
from fusion.gpu_kernels.source import Source, c_type

# Given a lane's steps down and across, an expression.
Spelling = Callable[[int, int], str]

_INTEGER_MULTIPLY_ADD = "#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))"
_FLOAT_MULTIPLY_ADD = "#define MULTIPLY_ADD(a, b, c) fma(a, b, c)"
# On a Zen 4 processor the PoCL wheel aborts when it compiles the built-in for wide vectors, so Clang contracts instead.
_CPU_MULTIPLY_ADD = f"""\
#if defined(__clang__) && defined(__x86_64__)
#define MULTIPLY_ADD(a, b, c) ({{ _Pragma("OPENCL FP_CONTRACT ON") (a) * (b) + (c); }})
#else
{_FLOAT_MULTIPLY_ADD}
#endif"""


class Epilogue(Renderer):
    """The kernel's instructions on a patch of sums, `down` by `across`.

    Integer sums are `uint`, which wraps. A skeleton sums `(left - left_zero) * right`, and, if the weights are
    `asymmetric`, `left - left_zero` as well: the right zero point is then taken off here, once for each result.
    """

    def __init__(self, launch: Launch, product: Product, down: Tile, across: Tile) -> None:
        source = Source(needs_wide_offsets(launch, *reaches_of(product)))
        super().__init__(launch, GroupLayout(((down, across),), (), 1), source)
        self._axes = down.axis, across.axis
        self._position = launch.kernel.product_position
        instruction = self.instructions[self._position]
        self._zero_points = instruction.args
        self._spellings: tuple[Spelling, Spelling]
        self.asymmetric = launch.kernel.has_right_zero
        self.sum_type = "uint" if self._zero_points else c_type(instruction.dtype)

    def begin(self, product: Product, is_cpu: bool) -> None:
        """Declare `Sum`, `MULTIPLY_ADD`, the pointers `left` and `right`, and `left_zero` if there is one."""
        source = self.source
        source.line(f"typedef {self.sum_type} Sum;")
        define_multiply_add(source, is_cpu, of_integers=bool(self._zero_points))
        source.line("const uint item = get_local_id(0);")
        for name, operand in (("left", product.left), ("right", product.right)):
            pointer = f"__global const {c_type(operand.dtype)} *"
            start = source.size(f"{name}_offset", operand.layout.offset)
            source.line(f"{pointer}{name} = ({pointer}){source.buffer(operand.buffer)} + {start};")
        if self._zero_points:
            self.body(Scope({}, {}, {}), needed_for(self.instructions, self._zero_points[:1]))
            source.line(f"const int left_zero = {self.value(self._zero_points[0], frozenset())};")

    def piece_fields(self, name: str, operand: Operand, width: int) -> dict[str, object]:
        """How to handle `width` neighbours of an operand: `Piece` is their type, `padding` a piece that stands for
        zeros, `elements` those of a variable `piece`, and `terms` the same as factors of the sum."""
        dtype = operand.dtype
        is_shifted = name == "left" and bool(self._zero_points)
        elements = [extract("piece", n, dtype, width) for n in range(width)]
        return {
            "name": name,
            "width": width,
            "Piece": wide_type(dtype, width),
            "padding": pack(["left_zero"] * width, dtype) if is_shifted else f"({wide_type(dtype, width)})(0)",
            "elements": ", ".join(elements),
            "terms": ", ".join(self._widened(e, dtype) + (" - left_zero" if is_shifted else "") for e in elements),
        }

    def finish(self, scope: Scope, sums: Spelling, left_sums: Spelling) -> None:
        """Write the instructions, for the patch that starts at `scope`."""
        self._spellings = sums, left_sums
        self.body(scope, schedule(self.launch.kernel))

    def compute(self, scope: Scope, n: int) -> Values:
        if n != self._position:
            return super().compute(scope, n)
        type_name = c_type(self.instructions[n].dtype)
        return {lane: self.source.let(type_name, self._sum(lane)) for lane in lanes_of(self.directions[n])}

    def _sum(self, lane: Lane) -> str:
        steps = {direction.axis: count for direction, count in lane}
        total, left_total = (spell(*(steps.get(axis, 0) for axis in self._axes)) for spell in self._spellings)
        return f"{total} - {left_total} * {self.value(self._zero_points[1], lane)}" if self.asymmetric else total

    def _widened(self, element: str, dtype: DType) -> str:
        if dtype == UPPER_HALVES:
            return f"as_float((uint){element} << 16)"
        return f"{self.source.helper('widen', FLOAT32)}({element})" if dtype == FLOAT16 else f"(Sum){element}"


def define_multiply_add(source: Source, is_cpu: bool, of_integers: bool = False) -> None:
    of_floats = _CPU_MULTIPLY_ADD if is_cpu else _FLOAT_MULTIPLY_ADD
    for line in (_INTEGER_MULTIPLY_ADD if of_integers else of_floats).splitlines():
        source.line(line)


def describe_window(source: Source, product: Product) -> None:
    """Give the kernel the sizes of a convolution's image and window."""
    _, height, width, channels = product.left.layout.shape
    for name, value in (("height", height), ("width", width), ("channels", channels)):
        source.size(name, value)
    for name in ("stride", "padding", "dilation"):
        for axis, value in zip("yx", getattr(product.window, name), strict=True):
            source.size(f"{name}_{axis}", value)


def reaches_of(product: Product) -> list[int]:
    """Bounds on the offsets that are computed for the operands, those of padding included."""
    layouts = [operand.layout for operand in product.operands]
    reaches = [abs(n) for layout in layouts for n in (*layout.bounds(), *layout.strides, *layout.shape)]
    if product.kind != ProductKind.MATMUL:
        _, _, width, channels = product.left.layout.shape
        window, taps = product.window, product.right.layout.shape[-3:-1]
        sides = zip(product.shape[1:3], window.stride, window.padding, taps, window.dilation, strict=True)
        # Tiles overhang the last row by a few more.
        down, across = ((count + 16) * stride + padding + tap * step for count, stride, padding, tap, step in sides)
        reaches.append(product.left.layout.size + (down * width + across) * channels)
    return reaches
