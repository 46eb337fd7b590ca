"""Rewrites a function's body so that each statement does one thing. A region can then begin and end inside a line.

`x = a * 2 + rng.random(n)` becomes `.0 = a * 2`, `.1 = rng.random`, `.2 = .1(n)` and `x = .0 + .2`. The order of
evaluation stays Python's. Temporaries have names that no user can write.
"""

import ast
import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from fusion._jit.scopes import FUNCTIONS, bound_by, parameters_of, scope_of, waits_for_warning
from fusion._jit.source import Definition, body_of

Syntax = TypeVar("Syntax", bound=ast.AST)

HIDDEN = "."
_OF_COMPREHENSIONS = ".each "
_EAGER = (ast.ListComp, ast.SetComp, ast.DictComp)


def is_temporary(name: str) -> bool:
    """Whether this holds the value of a sub-expression."""
    return name[0] == HIDDEN and name[1:].isdigit()


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def replaced(node: Syntax, **fields: Any) -> Syntax:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _is_dotted(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted(node.value))


class _Renamer(ast.NodeTransformer):
    def __init__(self, names: dict[str, str]) -> None:
        self.names = names

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return replaced(node, id=self.names.get(node.id, node.id))


class Lowering:
    """`body` is the new body. `firsts` are its statements with which one of the user's begins, and `as_written` has
    the body that each loop runs if it has no use for regions."""

    def __init__(self, definition: Definition) -> None:
        everything = [node for statement in body_of(definition) for node in ast.walk(statement)]
        # These may be set while a statement that has read them is still being evaluated, or may lose their value.
        unsteady = {name for node in everything if isinstance(node, ast.Nonlocal) for name in node.names}
        unsteady |= {node.target.id for node in everything if isinstance(node, ast.NamedExpr)}
        unsteady |= bound_by(node for node in everything if isinstance(node, ast.Delete))
        unsteady |= {node.name for node in everything if isinstance(node, ast.ExceptHandler) and node.name}
        self.locals = scope_of(definition).locals
        self._may_be_steady = self.locals - unsteady
        self.steady = self._may_be_steady.intersection(parameters_of(definition))  # those that surely have a value here
        self.firsts: set[ast.stmt] = set()
        self.as_written: dict[ast.stmt, list[ast.stmt]] = {}
        self.hidden: set[str] = set()
        self._count = self._comprehensions = 0
        self._out: list[ast.stmt] = []
        self.body = [*map(ast.fix_missing_locations, self.block(body_of(definition)))]

    def block(self, statements: Sequence[ast.stmt], target: Any = None) -> list[ast.stmt]:
        """Each of the user's statements has the temporaries to itself. The loops of a comprehension are part of one."""
        steady = self.steady
        self.steady |= self._may_be_steady & bound_by([target] if target else [])
        with self.branch() as made:
            for statement in statements:
                count, start = self._count, len(made)
                self._count = count if self._comprehensions else 0
                getattr(self, f"_{type(statement).__name__}", made.append)(statement)
                if not self._comprehensions:
                    self.firsts.add(made[start])
                    self._count = count
                if isinstance(statement, ast.Assign | ast.FunctionDef):
                    self.steady |= self._may_be_steady & bound_by([statement])
        self.steady = steady
        return made

    @contextlib.contextmanager
    def branch(self) -> Iterator[list[ast.stmt]]:
        outer, self._out = self._out, []
        yield self._out
        self._out = outer

    def emit(self, statement: Any, at: ast.AST) -> Any:
        self._out.append(ast.copy_location(statement, at))
        return statement

    def temporary(self) -> str:
        self._count += 1
        self.hidden.add(name := f"{HIDDEN}{self._count - 1}")
        return name

    def named(self, value: ast.expr, at: ast.AST) -> ast.Name:
        self.emit(store(name := self.temporary(), value), at)
        return ast.copy_location(load(name), at)

    def atom(self, node: Any) -> Any:
        """A constant or a variable with the value, or a slice or tuple of those."""
        operand = node.operand if isinstance(node, ast.UnaryOp) else node
        if node is None or isinstance(operand, ast.Constant):
            return node
        if isinstance(node, ast.Slice) or (isinstance(node, ast.Tuple) and ast.Starred not in map(type, node.elts)):
            return self.operation(node)
        value = self.operation(node)
        is_steady = isinstance(value, ast.Name) and (value.id in self.steady or value.id[0] == HIDDEN)
        return value if is_steady else self.named(value, node)

    def atoms(self, nodes: Sequence[ast.expr]) -> list[ast.expr]:
        """What is unpacked is unpacked before the next item is evaluated."""
        made: list[ast.expr] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                made.append(self.atom(node))
                continue
            star = replaced(node, value=self.atom(node.value))
            made.append(replaced(node, value=self.named(ast.Tuple([star], ast.Load()), node)))
        return made

    def operation(self, node: Any) -> Any:
        """One operation on atoms."""
        match node:
            case ast.Attribute(value) if not _is_dotted(value):
                return replaced(node, value=self.atom(value))
            case ast.BinOp():
                chain = [node]  # a long sum is a deep tree
                while isinstance(chain[-1].left, ast.BinOp):
                    chain.append(chain[-1].left)
                value = self.atom(chain[-1].left)
                for each in reversed(chain):
                    value = replaced(each, left=value, right=self.atom(each.right))
                    value = value if each is node else self.named(value, each)
                return value
            case ast.Call(function, args, keywords):
                fields = {"func": self.atom(function), "args": self.atoms(args)}
                fields["keywords"] = [replaced(each, value=self.atom(each.value)) for each in keywords]
            case ast.UnaryOp(_, operand):
                fields = {"operand": self.condition(operand) if type(node.op) is ast.Not else self.atom(operand)}
            case ast.Compare(left, [_], [right]):
                fields = {"left": self.atom(left), "comparators": [self.atom(right)]}
            case ast.Subscript(value, index):
                fields = {"value": self.atom(value), "slice": self.atom(index)}
            case ast.Slice(lower, upper, step):
                fields = {"lower": self.atom(lower), "upper": self.atom(upper), "step": self.atom(step)}
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                fields = {"elts": self.atoms(items)}
            case ast.Dict(keys, values) if None not in keys:
                pairs = [(self.atom(key), self.atom(value)) for key, value in zip(keys, values, strict=True)]
                fields = {"keys": [key for key, _ in pairs], "values": [value for _, value in pairs]}
            case ast.JoinedStr(parts):
                fields = {"values": [self.formatted(part) for part in parts]}
            case ast.NamedExpr(target, value):
                value = self.named(self.operation(value), node)
                self.emit(store(target.id, value), node)
                return value
            case ast.IfExp() | ast.BoolOp():
                return self.chosen(node, self.operation)
            case _ if isinstance(node, _EAGER) and not self.has_closure(node):
                return self.comprehension(node)
            case _:
                return node
        return replaced(node, **fields)

    def formatted(self, part: ast.expr) -> ast.expr:
        if not isinstance(part, ast.FormattedValue):
            return part
        text = self.named(ast.JoinedStr([replaced(part, value=self.atom(part.value))]), part)
        return replaced(part, value=text, conversion=-1, format_spec=None)

    def condition(self, node: ast.expr) -> Any:
        """An atom with the same truth. No operand is asked for its truth twice."""
        if not isinstance(node, ast.BoolOp):
            return self.atom(node)
        return self.chosen(node, lambda each: ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), self.condition(each))))

    def chosen(self, node: ast.IfExp | ast.BoolOp, value_of: Any) -> ast.expr:
        name = self.temporary()

        def setting(value: ast.expr) -> list[ast.stmt]:
            with self.branch() as statements:
                self.emit(store(name, value_of(value)), value)
            return statements

        if isinstance(node, ast.IfExp):
            self.emit(ast.If(self.condition(node.test), setting(node.body), setting(node.orelse)), node)
        else:
            first, *rest = node.values
            self._out += setting(first)
            test = load(name) if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), load(name))
            self.emit(ast.If(test, setting(rest[0] if len(rest) == 1 else replaced(node, values=rest)), []), node)
        return ast.copy_location(load(name), node)

    def has_closure(self, node: Any) -> bool:
        """Whether a comprehension's variables may be seen by a function, or be set again by a comprehension in it."""
        inner = [each for each in ast.walk(node) if each is not node]
        targets = [bound_by([each.target]) for each in inner if isinstance(each, ast.comprehension)]
        is_reused = len(set().union(*targets)) < sum(map(len, targets))
        return is_reused or any(isinstance(each, (*FUNCTIONS, ast.GeneratorExp)) for each in inner)

    def comprehension(self, node: Any) -> ast.expr:
        """The loops that it stands for."""
        iterable, targets = node.generators[0].iter, bound_by(each.target for each in node.generators)
        names = {name: f"{_OF_COMPREHENSIONS}{name}" for name in targets}
        node = _Renamer(names).visit(copy.deepcopy(node))
        self.hidden.update(names.values())
        empty = {ast.ListComp: ast.List([], ast.Load()), ast.DictComp: ast.Dict([], [])}
        made = self.named(empty.get(type(node)) or ast.Set([ast.Starred(ast.Tuple([], ast.Load()), ast.Load())]), node)
        iterable = self.atom(iterable)
        body: Any
        if isinstance(node, ast.DictComp):
            key = f"{_OF_COMPREHENSIONS}{made.id}"
            self.hidden.add(key)
            body = [store(key, node.key), ast.Assign([ast.Subscript(made, load(key), ast.Store())], node.value)]
        else:
            add = ast.Attribute(made, "append" if isinstance(node, ast.ListComp) else "add", ast.Load())
            body = [ast.Expr(ast.Call(add, [node.elt], []))]
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = [ast.If(test, body, [])]
            body = [ast.For(clause.target, iterable if clause is node.generators[0] else clause.iter, body, [])]
        self._comprehensions += 1
        self._For(ast.fix_missing_locations(ast.copy_location(body[0], node)))
        self._comprehensions -= 1
        return made

    def assign(self, target: Any, value: ast.expr, at: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List) and not all(isinstance(each, ast.Name) for each in target.elts):
            names = [self.temporary() for _ in target.elts]
            parts: list[Any] = [ast.Name(name, ast.Store()) for name in names]
            parts = [
                replaced(old, value=new) if type(old) is ast.Starred else new
                for old, new in zip(target.elts, parts, strict=True)
            ]
            self.emit(ast.Assign([replaced(target, elts=parts)], value), at)
            for each, name in zip(target.elts, names, strict=True):
                self.assign(each.value if isinstance(each, ast.Starred) else each, load(name), at)
        else:
            self.emit(ast.Assign([self.place(target)], value), at)

    def place(self, target: Any) -> Any:
        if isinstance(target, ast.Subscript):
            return self.operation(target)
        return replaced(target, value=self.atom(target.value)) if isinstance(target, ast.Attribute) else target

    def _Assign(self, node: ast.Assign) -> None:
        first, value = node.targets[0], self.operation(node.value)
        if len(node.targets) > 1 or not (isinstance(first, ast.Name) and first.id in self.locals):
            value = self.named(value, node.value)
        for target in node.targets:
            self.assign(target, value, node)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            self._out.append(node)
        else:
            self._Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name) and node.target.id in self.steady:
            self._out.append(replaced(node, value=self.atom(node.value)))
            return
        place = self.place(node.target)
        value = self.named(replaced(place, ctx=ast.Load()), place)
        self._out.append(replaced(node, target=ast.Name(value.id, ast.Store()), value=self.atom(node.value)))
        self.emit(ast.Assign([place], value), node)

    def _Expr(self, node: ast.Expr) -> None:
        self._out.append(replaced(node, value=self.operation(node.value)))

    def _Return(self, node: ast.Return) -> None:
        self._out.append(replaced(node, value=self.atom(node.value)))

    def _Assert(self, node: ast.Assert) -> None:
        self._out.append(node if sys.flags.optimize else replaced(node, test=self.condition(node.test)))

    def _If(self, node: ast.If) -> None:
        test = self.condition(node.test)
        self._out.append(replaced(node, test=test, body=self.block(node.body), orelse=self.block(node.orelse)))

    def _For(self, node: ast.For) -> None:
        loop = replaced(
            node, iter=self.atom(node.iter), body=self.block(node.body, node.target), orelse=self.block(node.orelse)
        )
        self._out.append(loop)
        self.as_written[loop] = node.body

    def _While(self, node: ast.While) -> None:
        test, body = node.test, node.body
        if not node.orelse and not isinstance(test, ast.Constant):
            leave = ast.copy_location(ast.If(test, [ast.Pass()], [ast.Break()]), test)
            test, body = ast.Constant(True), [ast.fix_missing_locations(leave), *body]
        self._out.append(loop := replaced(node, test=test, body=self.block(body), orelse=self.block(node.orelse)))
        self.as_written[loop] = body

    def _With(self, node: ast.With) -> None:
        first, *rest = node.items
        manager = replaced(first, context_expr=self.atom(first.context_expr))
        body = self.block([replaced(node, items=rest)] if rest else node.body)
        self._out.append(replaced(node, items=[manager], body=body))

    def _Try(self, node: ast.Try) -> None:
        if waits_for_warning(node):
            self._out.append(node)
            return
        body = self.block(node.body)
        handlers = [replaced(each, body=self.block(each.body)) for each in node.handlers]
        orelse, finalbody = self.block(node.orelse), self.block(node.finalbody)
        self._out.append(replaced(node, body=body, handlers=handlers, orelse=orelse, finalbody=finalbody))

    _TryStar = _Try

    def _Match(self, node: ast.Match) -> None:
        subject = self.atom(node.subject)
        cases = [replaced(each, body=self.block(each.body)) for each in node.cases]
        self._out.append(replaced(node, subject=subject, cases=cases))
