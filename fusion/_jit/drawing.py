"""An explanation as a picture: each kernel is a box around its part of the graph, and data flows downwards."""

import collections
import html
import textwrap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from fusion._jit.kernel_report import KernelReport, name_of_instruction
from fusion.core.kernel import READS
from fusion.core.operations import Op

# Monospace text, so that its width is known without measuring it.
_CHARACTER, _LINE = 7.3, 17
_NODE_HEIGHT, _ROW, _GAP, _PADDING, _MARGIN = 22, 40, 14, 14, 12
_COLUMNS = 84
_MOST_KERNELS, _MOST_NODES = 24, 60
_MOST_LANES, _LANE = 8, 8
_INK, _FAINT, _MEMORY = "#1f2933", "#7b8794", "#b45309"
_FILLS = {"read": "#fef3c7", "write": "#fde68a", "operation": "#ffffff"}
_BOXES = {"map": "#dbeafe", "reduce": "#dcfce7", "table": "#fae8ff"}


@dataclass(eq=False)
class _Node:
    label: str
    role: str
    sources: list["_Node"] = field(default_factory=list)
    buffer: Hashable = None
    row: int = 0
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return len(self.label) * _CHARACTER + 16


def _graph(kernel: KernelReport) -> list[_Node]:
    """Operands first. Numbers are left out, and all reads of one buffer are one node."""
    launch = kernel._step.launch
    reads: dict[int, _Node] = {}
    nodes: dict[int, _Node] = {}
    stations, sheets, _ = launch.pipeline or ((), (), None)
    tapped = {tap.instruction: sheets[tap.sheet].value for station in stations for tap in station.taps}

    def read(buffer: int, dtype: object) -> _Node:
        return reads.setdefault(buffer, _Node(f"read {dtype}", "read", buffer=kernel._buffer(buffer)))

    for n, (op, dtype, args, attribute, _) in enumerate(launch.kernel.instructions):
        sources = [nodes[arg] for arg in args if arg in nodes]
        if n in tapped:
            sources = [nodes[tapped[n]]] if tapped[n] in nodes else []
        elif op in READS:
            sources.insert(0, read(launch.accesses[attribute].buffer, dtype))
        elif op == Op.PRODUCT and launch.product is not None:
            sources += [read(each.buffer, each.dtype) for each in launch.product.operands if each.buffer >= 0]
            for scores in launch.parts[1:]:
                loads = [each for each in scores.kernel.instructions if each.op in READS]
                sources += [read(scores.accesses[each.attribute].buffer, each.dtype) for each in loads]
                sources += [read(each.buffer, each.dtype) for each in scores.product.operands] if scores.product else []
        if op == Op.STORE:
            nodes[n] = _Node(f"write {dtype}", "write", sources, kernel._buffer(launch.accesses[attribute].buffer))
        elif op in (Op.LOAD, Op.BITCAST) and sources:
            nodes[n] = sources[0]
        elif sources or op == Op.INDEX:
            nodes[n] = _Node(name_of_instruction(launch.kernel.instructions[n]), "operation", sources)
    found = list(dict.fromkeys([*reads.values(), *nodes.values()]))
    if len(found) <= _MOST_NODES:
        return found
    shown, writes = list(reads.values())[:6], [node for node in found if node.role == "write"][:6]
    summary = _Node(f"{len(kernel.operations):,} operations on {len(reads):,} arrays", "operation", shown)
    return [*shown, summary, *(_Node(node.label, "write", [summary], node.buffer) for node in writes)]


def _rows(nodes: list[_Node]) -> list[list[_Node]]:
    for node in nodes:
        node.row = max((source.row + 1 for source in node.sources), default=0)
    last = max((node.row for node in nodes), default=0)
    rows = collections.defaultdict(list)
    for node in nodes:
        rows[last if node.role == "write" else node.row].append(node)
    return [rows[row] for row in sorted(rows)]


def _width(row: list[_Node]) -> float:
    return sum(node.width + _GAP for node in row) - _GAP


class _Picture:
    def __init__(self, width: float) -> None:
        self.width = width
        self.y: float = _MARGIN
        self.boxes: list[str] = []
        self.edges: list[str] = []
        self.labels: list[str] = []
        self.writers: dict[Hashable, _Node] = {}
        self.lanes = 0

    def text(self, text: str, x: float, colour: str = _INK, weight: str = "normal") -> None:
        printable = "".join(each if each.isprintable() else " " for each in text)  # XML forbids control characters
        for line in textwrap.wrap(printable, _COLUMNS):
            self.y += _LINE
            style = f'fill="{colour}" font-weight="{weight}"'
            self.labels.append(f'<text x="{x}" y="{self.y - 4}" {style}>{html.escape(line)}</text>')

    def kernel(self, number: int, kernel: KernelReport, rows: list[list[_Node]]) -> None:
        top = self.y = self.y + _GAP
        self.y += _PADDING / 2
        self.text(f"{number}. {kernel._heading}", _MARGIN + _PADDING, weight="bold")
        self.y += _GAP
        for row in rows:
            row.sort(key=lambda node: sum(each.x for each in node.sources) / max(1, len(node.sources)))
            x = _MARGIN + (self.width - _width(row)) / 2
            for node in row:
                node.x, node.y = x + node.width / 2, self.y
                x += node.width + _GAP
                self.node(node)
            self.y += _ROW
        self.writers.update((node.buffer, node) for row in rows for node in row if node.role == "write")
        self.y -= _ROW - _NODE_HEIGHT - _PADDING / 2
        self.text(kernel._traffic, _MARGIN + _PADDING)
        self.text(f"ends because {kernel.reason}", _MARGIN + _PADDING)
        self.y += _PADDING / 2
        frame = f'x="{_MARGIN}" y="{top}" width="{self.width}" height="{self.y - top}" rx="8"'
        self.boxes.append(f'<rect class="kernel" {frame} fill="{_BOXES.get(kernel.kind, "#ffe4e6")}"/>')

    def node(self, node: _Node) -> None:
        frame = f'x="{node.x - node.width / 2}" y="{node.y}" width="{node.width}" height="{_NODE_HEIGHT}"'
        corner = 4 if node.role == "operation" else _NODE_HEIGHT / 2
        self.labels.append(f'<rect {frame} rx="{corner}" fill="{_FILLS[node.role]}" stroke="{_FAINT}"/>')
        self.labels.append(
            f'<text x="{node.x}" y="{node.y + 15}" text-anchor="middle">{html.escape(node.label)}</text>'
        )
        for source in dict.fromkeys(node.sources):
            start = source.y + _NODE_HEIGHT
            # An edge that skips rows bows out, to pass beside their nodes.
            bow = 0 if node.y - start < _ROW else 90 if source.x >= node.x else -90
            self.edge(
                f"M{source.x},{start} C{source.x + bow},{start + 12} {node.x + bow},{node.y - 12} {node.x},{node.y}"
            )
        if node.role == "read" and node.buffer in self.writers:
            writer = self.writers[node.buffer]
            self.lanes += 1
            lane = _MARGIN + self.width + _LANE * (1 + self.lanes % _MOST_LANES)
            start, end = writer.y + _NODE_HEIGHT, node.y
            self.edge(f"M{writer.x},{start} V{start + 4} H{lane} V{end - 8} H{node.x} V{end}", _MEMORY)

    def edge(self, path: str, colour: str = _FAINT) -> None:
        self.edges.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.3"/>')


def svg(heading: str, kernels: list[KernelReport], remarks: Callable[[int], list[str]]) -> str:
    """`remarks` is told how many of the kernels are shown."""
    kernels = kernels[:_MOST_KERNELS]
    graphs = [_rows(_graph(kernel)) for kernel in kernels]
    inner = max([_COLUMNS * _CHARACTER, *(_width(row) for rows in graphs for row in rows)])
    picture = _Picture(round(inner) + 2 * _PADDING)
    picture.text(heading, _MARGIN, weight="bold")
    for number, (kernel, rows) in enumerate(zip(kernels, graphs, strict=True), 1):
        picture.kernel(number, kernel, rows)
    picture.y += _PADDING / 2
    for remark in remarks(len(kernels)):
        picture.text(remark, _MARGIN, _MEMORY)
    size = f'width="{picture.width + 2 * _MARGIN + _MOST_LANES * _LANE}" height="{picture.y + _MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12" fill="{_INK}">'
    return "\n".join(
        [head, f'<rect {size} fill="#ffffff"/>', *picture.boxes, *picture.edges, *picture.labels, "</svg>"]
    )
