"""Writes the loads and stores of one access, as wide as its strides and alignment allow."""

from collections.abc import Callable

from fusion.core.dtypes import BOOL, DType, part_of
from fusion.core.kernel import Launch
from fusion.gpu_kernels.lanes import Direction, Lane, Scope, Values, either, lanes_of, when
from fusion.gpu_kernels.layouts.base import VECTOR_BYTES, GroupLayout
from fusion.gpu_kernels.layouts.streams import is_aligned
from fusion.gpu_kernels.source import Source, c_type
from fusion.gpu_kernels.spellings import from_word

_WORD_BYTES = 4


class Addresses:
    """Where the lanes of access `number` lie in one scope."""

    def __init__(
        self, source: Source, launch: Launch, layout: GroupLayout, scope: Scope, number: int, dtype: DType
    ) -> None:
        self.source = source
        self.launch = launch
        self.scope = scope
        self.number = number
        self.access = launch.accesses[number]
        self.dtype = dtype
        # Strides that are written into the code: 1, and the length of a short axis that is dense, as in a pixel.
        self.known = [1] + [
            tile.vector
            for loop, tiles in enumerate(layout.tiles)
            for tile in tiles
            if tile.whole and self.access.strides[loop][tile.axis] == 1
        ]
        terms = [source.size(f"offset{number}", self.access.offset)]
        for (loop, axis), start in scope.starts.items():
            if self.access.strides[loop][axis]:
                terms.append(f"{start} * {self._stride(loop, axis, bool(layout.tiles[loop]))}")
        self.first = source.let("offset", " + ".join(terms), "at")

    def offset(self, lane: Lane) -> str:
        """The element offset of a lane."""
        run, within = self._locate(lane)
        return f"{run} + {within}" if within else run

    def pointer(self, offset: str) -> str:
        return f"((__global {c_type(self.dtype)} *){self.source.buffer(self.access.buffer)} + ({offset}))"

    def read(self, lane: Lane, element: str) -> str:
        """A variable with the value of `element`, which is touched only if the lane exists."""
        value = f"({element} != 0)" if self.dtype == BOOL else element
        return self.source.let(c_type(self.dtype), either(self.scope.exists(lane), value, "0"))

    def load(self, directions: frozenset[Direction]) -> Callable[[], Values]:
        """Start the loads, and return what takes them apart, so that all can be under way before any is awaited.

        A wide load may pass the end of the data, but never of the buffer, whose size is a multiple of the width.
        """
        loaded: list[tuple[list[Lane], str]] = []
        for pointer, lanes in self._pieces(directions):
            if len(lanes) == 1:
                loaded.append((lanes, self.read(lanes[0], f"*{pointer}")))
            else:
                wide = wide_type(self.dtype, len(lanes))
                value = either(self.scope.exists(lanes[0]), f"*(__global {wide} *){pointer}", f"({wide})(0)")
                loaded.append((lanes, self.source.let(wide, value, "wide")))
        return lambda: self._apart(loaded)

    def gather(
        self, directions: frozenset[Direction], picking: frozenset[Direction], pick: Callable[[Lane], str]
    ) -> Values:
        """The elements at the further offset `pick`, which varies in the directions `picking`.

        Neighbours that share it are loaded at once if it turns out to keep them aligned.
        """
        source, exists = self.source, self.scope.exists
        loaded: list[tuple[list[Lane], str]] = []
        for picked in lanes_of(picking):
            run, within = self._locate(picked)
            # As wide as the pick or the launch's offsets, whichever is wider.
            moved = f"({pick(picked)} + ({run} - {self.first} + {within}))"
            for pointer, shared in self._pieces(directions - picking):
                lanes = [lane | picked for lane in shared]
                if len(lanes) == 1:
                    loaded.append((lanes, self.read(lanes[0], f"{pointer}[{moved}]")))
                    continue
                wide = wide_type(self.dtype, len(lanes))
                name = source.let(wide, "0", "wide")
                singly = [f"({either(exists(lane), f'{pointer}[{moved} + {n}]', '0')})" for n, lane in enumerate(lanes)]
                with source.block(f"if (({moved} & {len(lanes) - 1}) == 0)"):
                    source.line(when(exists(lanes[0]), f"{name} = *(__global {wide} *)({pointer} + {moved});"))
                source.line(f"else {name} = {pack(singly, self.dtype)};")
                loaded.append((lanes, name))
        return self._apart(loaded)

    def store(self, directions: frozenset[Direction], value: Callable[[Lane], str]) -> None:
        source, exists = self.source, self.scope.exists
        for pointer, lanes in self._pieces(directions):
            singly = [when(exists(lane), f"{pointer}[{n}] = {value(lane)};") for n, lane in enumerate(lanes)]
            if len(lanes) == 1:
                source.line(singly[0])
                continue
            packed = pack([value(lane) for lane in lanes], self.dtype)
            source.line(
                when(exists(lanes[-1]), f"*(__global {wide_type(self.dtype, len(lanes))} *){pointer} = {packed};")
            )
            if exists(lanes[-1]) != exists(lanes[0]):
                with source.block("else"):
                    for statement in singly[:-1]:
                        source.line(statement)

    def _apart(self, loaded: list[tuple[list[Lane], str]]) -> Values:
        values: Values = {}
        for lanes, name in loaded:
            for n, lane in enumerate(lanes):
                element = extract(name, n, self.dtype, len(lanes))
                values[lane] = name if len(lanes) == 1 else self.source.let(c_type(self.dtype), element)
        return values

    def _stride(self, loop: int, axis: int, is_tiled: bool = True) -> str:
        stride = self.access.strides[loop][axis]
        if is_tiled and stride in self.known:
            return str(stride)
        return self.source.size(f"stride{self.number}_{loop}_{axis}", stride)

    def _is_known(self, direction: Direction) -> bool:
        return not direction.spaced and self.access.strides[direction.loop][direction.axis] in self.known

    def _locate(self, lane: Lane) -> tuple[str, int]:
        """A lane's offset, as a part known at run time and a part known now."""
        terms, within = [self.first], 0
        for direction, steps in sorted(lane):
            loop, axis = direction.loop, direction.axis
            if self._is_known(direction):
                within += steps * int(self.access.strides[loop][axis])
            elif self.access.strides[loop][axis]:
                spacing = f" * {self.scope.spacings[loop, axis]}" if direction.spaced else ""
                terms.append(f"{steps}{spacing} * {self._stride(loop, axis)}")
        return " + ".join(terms), within

    def _pieces(self, directions: frozenset[Direction]) -> list[tuple[str, list[Lane]]]:
        """Pointers, each with the neighbouring lanes that one instruction can move."""
        runs: dict[str, list[tuple[int, Lane]]] = {}
        for lane in lanes_of(directions):
            run, within = self._locate(lane)
            runs.setdefault(run, []).append((within, lane))
        inside = {(direction.loop, direction.axis) for direction in directions if self._is_known(direction)}
        pieces = []
        for run, members in runs.items():
            members.sort(key=lambda member: member[0])
            count = len(members)
            width = min(count & -count, VECTOR_BYTES // self.dtype.itemsize)
            is_dense = [within for within, _ in members] == list(range(count))
            if not (is_dense and is_aligned(self.launch, self.access, width, inside)):
                width = 1
            for n in range(0, count, width):
                pointer = f"({self.pointer(run)} + {members[n][0]})" if members[n][0] else self.pointer(run)
                pieces.append((pointer, [lane for _, lane in members[n : n + width]]))
        return pieces


def wide_type(dtype: DType, width: int) -> str:
    """The type that moves `width` neighbours. Narrow ones go in words: drivers move their vectors piece by piece."""
    if width == 1:
        return c_type(dtype)
    if dtype.kind == "c":
        return wide_type(part_of(dtype), 2 * width)
    if dtype.itemsize >= _WORD_BYTES:
        return f"{c_type(dtype)}{width}"
    return {2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}[width * dtype.itemsize]


def extract(wide: str, n: int, dtype: DType, width: int) -> str:
    """Element n of a variable of `wide_type`."""
    if width == 1:
        return wide
    if dtype.kind == "c":
        return f"{wide}.s{2 * n}{2 * n + 1}"
    if dtype.itemsize >= _WORD_BYTES:
        return f"{wide}.s{n}"
    word, byte = divmod(n * dtype.itemsize, _WORD_BYTES)
    return from_word(f"{wide}{f'.s{word}' if width * dtype.itemsize > _WORD_BYTES else ''} >> {8 * byte}", dtype)


def pack(values: list[str], dtype: DType) -> str:
    """Neighbours as one value of `wide_type`."""
    itemsize, words = dtype.itemsize, values
    if itemsize < _WORD_BYTES:
        each, unsigned = _WORD_BYTES // itemsize, "uchar" if itemsize == 1 else "ushort"
        shifted = [f"(uint)({unsigned}){value} << {8 * itemsize * (n % each)}" for n, value in enumerate(values)]
        words = [" | ".join(shifted[n : n + each]) for n in range(0, len(values), each)]
    return f"({wide_type(dtype, len(values))})({', '.join(words)})"
