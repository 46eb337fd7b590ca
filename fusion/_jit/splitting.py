"""A function as numbered pieces, with the variables that are still needed after each."""

import ast
import functools
import re
from dataclasses import dataclass, field
from typing import Any

from fusion._jit.pieces import HIDDEN, Lowering
from fusion._jit.scopes import FUNCTIONS, bound_by, mentioned_in, scope_of, waits_for_warning
from fusion._jit.source import Definition, body_of

JUMPS = (ast.Return, ast.Break, ast.Continue)
# A function that uses one of these would see our temporaries, or miss variables that nothing else reads.
_REFLECTIVE = frozenset({"locals", "eval", "exec", "breakpoint", "set_trace", "f_locals"})
_EVALUATING = ("evaluate", "re_evaluate", "eval", "query")  # of numexpr and pandas
_SHOW_VARIABLES = ("vars", "dir")  # without arguments


@dataclass(eq=False, slots=True)
class Piece:
    """A statement of the lowered function. Those inside it have the numbers from its own up to `end`.

    `statement` is the number of the first piece of the user's statement. `live` is what may be read after this one,
    `needed` what may be read from its start on, `again` from the start of one of its rounds on, and `always` what may
    be read if it raises.
    """

    node: ast.stmt
    number: int
    block: list["Piece"]
    statement: int
    end: int = 0
    live: frozenset[str] = frozenset()
    needed: frozenset[str] = frozenset()
    again: frozenset[str] = frozenset()
    always: frozenset[str] = frozenset()
    inner: dict[int, list["Piece"]] = field(default_factory=dict)  # by the id of one of its lists of statements

    @property
    def following(self) -> list["Piece"]:
        """This one and the rest of its block, up to any jump out of it."""
        rest = self.block[self.block.index(self) :]
        return rest[: next((n for n, each in enumerate(rest) if isinstance(each.node, JUMPS)), None)]

    @property
    def stored(self) -> ast.expr | None:
        """The expression whose value this piece puts into a variable, if that is all it does."""
        node = self.node
        return node.value if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) else None

    def key(self, name: str) -> str:
        """Under which a region that ends with this piece delivers the variable. Statements share their temporaries."""
        return f"{name} of {self.statement}" if name[0] == HIDDEN else name


def bodies_of(node: Any) -> list[list[ast.stmt]]:
    """The lists of statements that belong to the same function, in the order of the source."""
    is_whole = isinstance(node, ast.Try | ast.TryStar) and waits_for_warning(node)
    if is_whole or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return []
    clauses = [each.body for each in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
    bodies = (getattr(node, "body", []), *clauses, getattr(node, "orelse", []), getattr(node, "finalbody", []))
    return [body for body in bodies if body]


def head_of(node: ast.stmt) -> list[ast.AST]:
    """All of a statement but those lists."""
    inner = {id(each) for body in bodies_of(node) for each in body}
    if not inner:
        return [node]
    parts = [part for each in ast.iter_child_nodes(node) for part in _clause_parts(each)]
    return [part for part in parts if id(part) not in inner]


def _clause_parts(node: ast.AST) -> list[ast.AST]:
    return list(ast.iter_child_nodes(node)) if isinstance(node, ast.ExceptHandler | ast.match_case) else [node]


@functools.lru_cache(maxsize=1024)
def is_reflective(definition: Definition) -> bool:
    for node in ast.walk(definition):
        if getattr(node, "id", None) in _REFLECTIVE or getattr(node, "attr", None) in ("set_trace", "f_locals"):
            return True
        if isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", None) in _SHOW_VARIABLES:
            return True
    return False


class SplitFunction:
    """`exposed` are the variables that can be read other than by the function's own statements.

    `loops` has, for the number of each piece of a loop's first line, that loop.
    """

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.lowering = Lowering(definition)
        self.pieces: list[Piece] = []
        self.body = self._numbered(self.lowering.body, 0)
        self.loops = {
            x.number: loop
            for loop in reversed(self.pieces)
            if isinstance(loop.node, ast.For | ast.While)
            for x in _header(loop)
        }
        self.captured = _captured(self.lowering.body)
        self.exposed = (self.captured | _perhaps_read_by_name(definition)) & scope_of(definition).locals
        self._live_before(self.body, frozenset(), frozenset(), self.exposed)

    def _numbered(self, statements: list[ast.stmt], statement: int) -> list[Piece]:
        block: list[Piece] = []
        for node in statements:
            statement = len(self.pieces) if node in self.lowering.firsts else statement
            piece = Piece(node, len(self.pieces), block, statement)
            self.pieces.append(piece)
            block.append(piece)
            piece.inner = {id(body): self._numbered(body, statement) for body in bodies_of(node)}
            piece.end = len(self.pieces)
        return block

    def _live_before(
        self, block: list[Piece], live: frozenset[str], on_jump: frozenset[str], always: frozenset[str]
    ) -> frozenset[str]:
        """`live` is needed after the block, `on_jump` after a `break` or `continue`, and `always` anywhere in it."""
        for piece in reversed(block):
            node, blocks = piece.node, piece.inner.values()
            piece.live = after = live | always
            reads = frozenset(mentioned_in(head_of(node)))
            if isinstance(node, ast.For | ast.While):
                body = piece.inner[id(node.body)]
                head = [node.target if isinstance(node, ast.For) else node.test]
                live = after | self._live_before(piece.inner.get(id(node.orelse), []), after, on_jump, always)
                live |= mentioned_in(head)
                piece.again = live = live | (
                    self._live_before(body, live, live, always) - bound_by(head[: isinstance(node, ast.For)])
                )
                self._live_before(body, live, live, always)
                live |= reads
            elif isinstance(node, ast.If):
                branches = (piece.inner.get(id(body), []) for body in (node.body, node.orelse))
                live = reads.union(*(self._live_before(each, after, on_jump, always) for each in branches))
            elif blocks:  # control may pass from anywhere in one block to another, or to the end
                later = [each.node for block in list(blocks)[isinstance(node, ast.With | ast.Try) :] for each in block]
                needed = after | on_jump | reads | mentioned_in(later)
                live = needed.union(*(self._live_before(each, needed, on_jump, needed) for each in blocks))
            elif isinstance(node, JUMPS):
                live = reads | (frozenset() if isinstance(node, ast.Return) else on_jump)
            else:
                targets = node.targets if isinstance(node, ast.Assign) else []
                live = reads | (after - bound_by(targets))
            piece.needed, piece.always = live | always, always
        return live | always


def _header(loop: Piece) -> list[Piece]:
    return [each for each in loop.block if each.statement == loop.statement and each.number <= loop.number]


def _captured(body: list[ast.stmt]) -> frozenset[str]:
    closures = (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp)
    return frozenset(mentioned_in(each for node in body for each in ast.walk(node) if isinstance(each, closures)))


def _perhaps_read_by_name(definition: Definition) -> set[str]:
    """A library may look into its caller's frame, as `numexpr.evaluate("a + 1")` does. So a variable is kept if a
    string names it, if such a call may be given a string from elsewhere, or if the function never reads it."""
    body = body_of(definition)
    nodes = [each for statement in body for each in ast.walk(statement)]
    if any(map(_evaluates_unseen_text, nodes)):
        return set(scope_of(definition).locals)
    prose = [each for node in nodes if isinstance(node, ast.Raise | ast.Assert) for each in ast.walk(node)]
    prose += [node.value for node in nodes if isinstance(node, ast.Expr)]
    texts = {node for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str}.difference(prose)
    words = {word for node in texts for word in re.findall(r"\w+", str(node.value))}
    counters = bound_by(node.target for node in nodes if isinstance(node, ast.For))
    return words | (bound_by(body) - mentioned_in(body) - counters - {"_"})


def _evaluates_unseen_text(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or (node.args and isinstance(node.args[0], ast.Constant)):
        return False
    return getattr(node.func, "attr", getattr(node.func, "id", None)) in _EVALUATING


split_of = functools.lru_cache(maxsize=512)(SplitFunction)
