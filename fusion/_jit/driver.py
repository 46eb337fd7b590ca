"""Compiles a split function. Each piece either runs as written, or has been done by a region that began before it:

    if .stop <= 7: .done, .stop, .out = .visitor.visit(7, locals())
    if .done <= 7: x = a + b
    elif "x" in .out: x = .out.pop("x")

The pieces before `.done` are done, and those before `.stop` need no visit. The code has the function's own name, file,
lines and variables, so tracebacks, warnings and logs read as they would undecorated.
"""

import ast
import functools
import itertools
from types import CodeType
from typing import Any

from fusion._jit.pieces import HIDDEN, is_temporary, load, replaced, store
from fusion._jit.scopes import bound_by, mentioned_in, own_nodes, scope_of
from fusion._jit.source import compiled
from fusion._jit.splitting import JUMPS, Piece, SplitFunction, head_of

VISITOR = ".visitor"  # the cell through which the code reaches its `Visitor`
JUMP, JUMP_VALUE = ".jump", ".value"  # among a region's variables: a line and an error, or None and what is returned
_DONE, _STOP, _OUT, _LINE = ".done", ".stop", ".out", ".line"
_DECLARATIONS = (ast.Global, ast.Nonlocal)


def _of_visitor(name: str, *args: Any) -> ast.Call:
    operands = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(load(VISITOR), name, ast.Load()), operands, [])


def _compare(left: str, comparison: ast.cmpop, right: int) -> ast.Compare:
    return ast.Compare(load(left), [comparison], [ast.Constant(right)])


def _set_all(names: Any, value: Any) -> list[ast.stmt]:
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(names)]
    return [ast.Assign(targets, ast.Constant(value))] if targets else []


def _moved(node: Any) -> Any:
    """A temporary is let go of as it is used: NumPy reuses the memory of an operand that nothing else holds."""
    if not isinstance(node, ast.Name) or not is_temporary(node.id):
        return node
    cleared = ast.NamedExpr(ast.Name(node.id, ast.Store()), ast.Constant(None))
    return ast.Subscript(ast.Tuple([node, cleared], ast.Load()), ast.Constant(0), ast.Load())


def _lent(node: ast.expr) -> Any:
    """An argument that may be a function for a library to call."""
    if not isinstance(node, ast.Name):
        return node
    lends = ast.Attribute(load(VISITOR), "lends", ast.Load())
    return ast.copy_location(ast.IfExp(lends, _of_visitor("lent", node), _moved(node)), node)


def _popped(key: str) -> ast.Call:
    return ast.Call(ast.Attribute(load(_OUT), "pop", ast.Load()), [ast.Constant(key)], [])


def _jumps_from(loop: ast.stmt) -> list[ast.stmt]:
    """A loop that ran as machine code may have raised at one of its lines, or returned."""
    nodes = [each for each in own_nodes([loop]) if hasattr(each, "lineno")]
    body: list[ast.stmt] = [store(_LINE, _popped(JUMP))]
    for line, node in {each.lineno: each for each in reversed(nodes)}.items():
        body.append(
            ast.copy_location(ast.If(_compare(_LINE, ast.Eq(), line), [ast.Raise(_popped(JUMP_VALUE))], []), node)
        )
    body += [ast.Return(_popped(JUMP_VALUE))] * any(isinstance(each, ast.Return) for each in nodes)
    return [ast.If(ast.Compare(ast.Constant(JUMP), [ast.In()], [load(_OUT)]), body, [])]


class _WithoutDeclarations(ast.NodeTransformer):
    """They are made once, at the top, since a loop's body appears twice."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, _DECLARATIONS):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        lists = {name: [*map(self.visit, value)] for name, value in ast.iter_fields(node) if type(value) is list}
        return replaced(node, **lists) if lists else node


class _Generator:
    def __init__(self, split: SplitFunction) -> None:
        self.split = split
        self.locals = scope_of(split.definition).locals | split.lowering.hidden
        declares = any(isinstance(each, _DECLARATIONS) for each in own_nodes(split.lowering.body))
        self.written = _WithoutDeclarations().visit if declares else lambda node: node

    def block(self, pieces: list[Piece]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for number, group in itertools.groupby(pieces, lambda piece: piece.statement):
            parts = list(group)
            first, last = parts[0], parts[-1]
            *leading, ending = (self.piece(piece, visits=piece is not first) for piece in parts)
            body = [each for statements in leading for each in statements]
            if leading and first.number == number and not isinstance(last.node, JUMPS):
                names = bound_by(piece.node for piece in parts)
                hidden = {name for name in names if name[0] == HIDDEN}
                spent = hidden - mentioned_in(head_of(last.node)) if last.inner else ()  # not kept during its blocks
                body += [*_set_all(spent, None), *ending, *_set_all(hidden, None)]
                body = [ast.If(_compare(_DONE, ast.GtE(), last.end), self.taken(last, names - hidden), body)]
            else:
                body += ending
            made += [ast.copy_location(each, first.node) for each in (*self.visit(first), *body)]
        return made

    def visit(self, piece: Piece) -> list[ast.stmt]:
        if isinstance(piece.node, JUMPS):
            return []
        targets = ast.Tuple([ast.Name(name, ast.Store()) for name in (_DONE, _STOP, _OUT)], ast.Store())
        asked = ast.Assign([targets], _of_visitor("visit", piece.number, _of_visitor("locals")))
        return [ast.If(_compare(_STOP, ast.LtE(), piece.number), [asked], [])]

    def piece(self, piece: Piece, visits: bool) -> list[ast.stmt]:
        made = self.as_written(piece)
        if not isinstance(piece.node, JUMPS):
            made = [ast.If(_compare(_DONE, ast.LtE(), piece.number), made, self.taken(piece, bound_by([piece.node])))]
        return [ast.copy_location(each, piece.node) for each in (*(self.visit(piece) if visits else ()), *made)]

    def taken(self, piece: Piece, names: set[str]) -> list[ast.stmt]:
        """A variable that no later statement reads comes as `gone`, and is left without a value."""
        made: list[ast.stmt] = []
        for name in sorted(names & self.locals):
            key = ast.Constant(piece.key(name))
            body: list[ast.stmt] = [store(name, _popped(piece.key(name)))]
            if name[0] != HIDDEN:
                is_gone = ast.Compare(load(name), [ast.Is()], [ast.Attribute(load(VISITOR), "gone", ast.Load())])
                body.append(ast.If(is_gone, [ast.Delete([ast.Name(name, ast.Del())])], []))
            made.append(ast.If(ast.Compare(key, [ast.In()], [load(_OUT)]), body, []))
        return made + (_jumps_from(piece.node) if isinstance(piece.node, ast.For | ast.While) else []) or [ast.Pass()]

    def as_written(self, piece: Piece) -> list[ast.stmt]:
        node: Any = piece.node
        if not piece.inner:
            is_lowered = isinstance(node, ast.Assign | ast.Expr)
            return [replaced(node, value=self.operation(node.value)) if is_lowered else self.written(node)]
        blocks = {identity: self.block(block) for identity, block in piece.inner.items()}

        def with_blocks(node: Any) -> Any:
            return replaced(
                node, **{name: blocks[id(value)] for name, value in ast.iter_fields(node) if id(value) in blocks}
            )

        clauses = {
            name: [*map(with_blocks, getattr(node, name))] for name in ("handlers", "cases") if hasattr(node, name)
        }
        made = replaced(with_blocks(node), **clauses)
        if isinstance(node, ast.With):
            made.body = [ast.Try(made.body, [], [], [ast.Expr(_of_visitor("call_back"))])]
        if not isinstance(node, ast.For | ast.While):
            return [made]
        flag = f".plain {piece.number}"
        gives_up = ast.NamedExpr(ast.Name(flag, ast.Store()), _of_visitor("gives_up", piece.number))
        plain = [*map(self.written, self.split.lowering.as_written[node])]
        made.body = [
            ast.If(ast.BoolOp(ast.Or(), [load(flag), gives_up]), plain, _set_all([_DONE, _STOP], 0) + made.body)
        ]
        if isinstance(node, ast.For):
            made.iter = ast.copy_location(_of_visitor("watched", piece.number, _moved(node.iter)), node.iter)
        return [store(flag, _of_visitor("enters", piece.number, _compare(_STOP, ast.GtE(), piece.end))), made]

    def operation(self, node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, _, right):
                return replaced(node, left=_moved(left), right=_moved(right))
            case ast.UnaryOp(_, operand) if not isinstance(node.op, ast.Not):
                return replaced(node, operand=_moved(operand))
            case ast.Call(function, args, keywords):
                callee = ast.copy_location(_of_visitor("callee", function), node)
                args = [*map(_lent, args[:1]), *map(_moved, args[1:])]
                keywords = [replaced(each, value=_lent(each.value)) if each.arg else each for each in keywords]
                return replaced(node, func=callee, args=args, keywords=keywords)
        return node


@functools.lru_cache(maxsize=512)
def driver_of(split: SplitFunction, code: CodeType) -> CodeType | None:
    """None if Python cannot compile it, as when its blocks are nested too deeply."""
    scope, definition = scope_of(split.definition), split.definition
    flags = [f".plain {piece.number}" for piece in split.pieces if isinstance(piece.node, ast.For | ast.While)]
    body: list[ast.stmt] = [
        *([ast.Global(sorted(scope.globals))] if scope.globals else []),
        *([ast.Nonlocal(sorted(scope.nonlocals))] if scope.nonlocals else []),
        *_set_all([_DONE, _STOP], 0),
        *_set_all(
            [_OUT, _LINE, *flags, *split.lowering.hidden], None
        ),  # `locals()` is slow for a variable without a value
        *_Generator(split).block(split.body),
    ]
    function: Any = ast.parse("def driver(): pass").body[0]
    function.name, function.args, function.body = code.co_name, definition.args, body
    for each in (function, *body):
        if not hasattr(each, "end_col_offset") or each is function:
            ast.copy_location(each, definition)
    made = compiled(function, code, [VISITOR])
    return made and made.replace(co_qualname=code.co_qualname)
