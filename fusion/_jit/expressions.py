"""Evaluates the user's expressions on stand-ins. Each operation, `is` and attributes included, goes to the tracer."""

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fusion._array.array import Array
from fusion._jit import libraries, purity
from fusion._jit.namespaces import Surroundings
from fusion._jit.obstacles import Cause
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.scopes import Scope, bound_by
from fusion._jit.source import Definition
from fusion._jit.values import MISSING, Sort, Truth, actual, is_ref
from fusion._ops.formulas import TRUTHS
from fusion.core import sizes
from fusion.core.sizes import varies

OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: operator.not_},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
# A loop is unrolled while it stays within this much work. Beyond that, recording its body once is quicker, and fusing
# more rounds gains little. The items of a list may each need a record of their own anyway.
MOST_IN_LOOP, MOST_OVER_ITEMS = 512, 8192
_MOST_ON_ELEMENTS = 32  # of a loop that works on no array as a whole, which is quicker as machine code
# Rounds that each write another slice of an array do not fuse. Machine code takes them, in strips of columns if it can.
_MOST_PLANES, _MOST_STRIDED_PLANES = 16, 4
_WORTH_REMEMBERING = 48  # of the work that showed a loop to be long, which three attempts would each do
_MOST_COUNTS = 2  # that a loop is unrolled for
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class StackFrame:
    """The variables of one scope. `values` holds `MISSING` for one that has been deleted."""

    def __init__(self, scope: Scope, surroundings: Surroundings, parent: "StackFrame | None" = None) -> None:
        self.scope = scope
        self.surroundings = surroundings
        self.parent = parent
        self.values: dict[str, Any] = {}
        self.first: str | None = None  # the parameter that `super()` takes for the instance
        self.stored: ast.expr | None = None  # what goes straight into a variable, after which the region can end

    def owner(self, name: str) -> "StackFrame | None":
        if name in self.scope.locals:
            return self
        return None if self.parent is None or name in self.scope.globals else self.parent.owner(name)

    def load(self, name: str) -> Any:
        if (owner := self.owner(name)) is not None:
            return owner.local(name)
        if name in self.surroundings.function.__code__.co_freevars and name not in self.scope.globals:
            return self.surroundings.cell_value(name)
        return self.surroundings.global_value(name)

    def local(self, name: str) -> Any:
        if (value := self.values.get(name, MISSING)) is MISSING:
            raise UnboundLocalError(f"{name!r} has no value")
        if type(value) is Truth:
            self.surroundings.reader.give_up("Python needs the value of an array", cause=Cause.ORDER)
        return value

    def store(self, name: str, value: Any) -> None:
        owner = self.owner(name)
        if owner is None:
            self.surroundings.reader.give_up(f"{name}, which is not a local variable, is set")
        owner.set(name, value)

    def set(self, name: str, value: Any) -> None:
        self.values[name] = value


class Evaluator:
    def __init__(self, tracer: ArrayRecorder, frame: StackFrame) -> None:
        self.tracer = tracer
        self.frame = frame
        function = frame.surroundings.function
        self.filename = function.__code__.co_filename
        self.is_users = not purity.is_installed(function)
        self.is_library = libraries.is_library(function)

    def closure(self, definition: Definition) -> Any:
        raise NotImplementedError

    def at(self, node: Any) -> None:
        self.tracer.node, self.tracer.in_library = node, self.is_library
        if self.is_users or self.tracer.line is None:
            self.tracer.line = self.filename, node.lineno

    def do(self, node: ast.AST, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.at(node)
        return self.tracer.call(function, *args, **kwargs)

    def unknown(self, node: Any) -> NoReturn:
        self.at(node)
        self.tracer.give_up(f"{type(node).__name__.lower()} is left to Python")

    def evaluate(self, node: ast.expr | None) -> Any:
        return None if node is None else getattr(self, f"_{type(node).__name__}", self.unknown)(node)

    def holds(self, node: ast.expr) -> bool:
        return bool(self.do(node, bool, self.evaluate(node)))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.at(target)
            self.frame.store(target.id, value)
        elif isinstance(target, ast.Attribute):
            self.do(target, setattr, self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self.do(target, operator.setitem, self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = list(self.rounds(target, value, MOST_OVER_ITEMS))
            for star in (n for n, each in enumerate(target.elts) if isinstance(each, ast.Starred)):
                end = max(star, len(items) - (len(target.elts) - star - 1))
                items[star:end] = [items[star:end]]
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each.value if isinstance(each, ast.Starred) else each, item)

    def rounds(self, node: Any, iterable: Any, most: float | None = None) -> Iterator[Any]:
        """The items of a loop, for as long as it looks short enough to unroll."""
        tracer, today = self.tracer, actual(iterable) if is_ref(iterable, *Sort) else iterable
        self.at(node)
        is_counted = type(today) in (range, str, bytes) or hasattr(type(today), "__array_function__")
        most = most or (MOST_IN_LOOP if is_counted else MOST_OVER_ITEMS)
        if type(today) is Array and today.ndim:
            count = today.shape[0]
        else:
            count = len(today) if is_counted or type(today) in (list, tuple, dict) else 0
        varying = iterable if is_ref(iterable, Sort.PLAIN) else count if varies(count) else None
        is_changing = varying is not None and tracer.variety(varying) > _MOST_COUNTS and tracer.can_split
        start, done, before = tracer.work, 0, (tracer.element_accesses, tracer.array_operations)
        long_loops = tracer.options.long_loops
        key = (self.filename, node.lineno, isinstance(node, ast.stmt), sizes.today(count))
        if count <= most and key not in long_loops and not (is_changing and not tracer.options.insists):
            # The guard on a range is taken back if the loop turns out too long, as it is for any greater count too.
            lines = len(tracer.script.lines)
            pinned = tracer.pin(iterable) if type(today) is range else iterable
            guard = tracer.script.lines[lines:]
            for done, item in enumerate(self.do(node, iter, pinned), 1):
                tracer.work += 1 / 8
                if isinstance(node, ast.stmt):
                    self.at(node)
                    tracer.tape.between_rounds()
                planes, strided = len(tracer.planes), tracer.strided_writes
                yield item
                if done == 2 and len(tracer.planes) > planes and is_counted and self._may_be_native(node):
                    rounds = _MOST_STRIDED_PLANES if tracer.strided_writes > strided else _MOST_PLANES
                    most = min(most, (tracer.work - start) / done * rounds) if count > rounds else most
                is_on_elements = tracer.element_accesses > before[0] and tracer.array_operations == before[1]
                if is_on_elements and tracer.can_split and isinstance(node, ast.stmt):
                    most = _MOST_ON_ELEMENTS
                if (tracer.work - start) / done * max(count, done) > most and count != done:
                    break
            else:
                return
            del tracer.script.lines[lines : lines + len(guard)]
        self.at(node)
        least = most * done / (tracer.work - start) if done else long_loops.get(key, most)
        if tracer.work - start > _WORTH_REMEMBERING and isinstance(node, ast.stmt):
            long_loops[key] = least
        if is_ref(iterable, Sort.PLAIN, Sort.OBJECT) and count and not is_changing:
            tracer.require(f"len({tracer.text(iterable)}) > {min(int(least), count - 1)}")
        tracer.give_up("a long loop is compiled apart from what is around it")

    def _may_be_native(self, node: ast.AST) -> bool:
        tracer = self.tracer
        return tracer.can_split and isinstance(node, ast.For) and not self.is_library and tracer.placement.home is None

    def spread(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.rounds(node, self.evaluate(node.value), MOST_OVER_ITEMS)
            else:
                values.append(self.evaluate(node))
        return values

    def key(self, value: Any) -> Any:
        """An item of a set, or a key of a dict."""
        value = self.tracer.opened(value)
        if not self.tracer.is_static(value):
            self.tracer.give_up("a key is not a plain value")
        return self.tracer.pin(value)

    def pairs(self, node: ast.expr) -> list[tuple[Any, Any]]:
        mapping = self.tracer.opened(self.evaluate(node))
        return list(mapping.items()) if issubclass(type(mapping), dict) else self.unknown(node)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        self.at(node)
        return self.frame.load(node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.do(node, getattr, self.evaluate(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.do(node, operator.getitem, self.evaluate(node.value), self.evaluate(node.slice))

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(self.evaluate(node.lower), self.evaluate(node.upper), self.evaluate(node.step))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.do(node, OPERATORS[type(node.op)], self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain: list[ast.BinOp] = [node]  # a long sum is a deep tree
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for each in reversed(chain):
            value = self.do(each, OPERATORS[type(each.op)], value, self.evaluate(each.right))
        return value

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        for each in node.values[:-1]:
            value = self.evaluate(each)
            if self.do(each, bool, value) == isinstance(node.op, ast.Or):
                return value
        return self.evaluate(node.values[-1])

    def _Compare(self, node: ast.Compare) -> Any:
        left, outcome = self.evaluate(node.left), True
        for comparison, operand in zip(node.ops, node.comparators, strict=True):
            if not self.do(node, bool, outcome):
                break
            right = self.evaluate(operand)
            if isinstance(comparison, ast.In | ast.NotIn):
                contains = self.do(node, bool, self.do(node, operator.contains, right, left))
                outcome = contains == isinstance(comparison, ast.In)
            else:
                outcome = self.do(node, OPERATORS[type(comparison)], left, right)
            left = right
        return outcome

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.evaluate(node.body if self.holds(node.test) else node.orelse)

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.spread(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.spread(node.elts)

    def _Set(self, node: ast.Set) -> Any:
        return set(map(self.key, self.spread(node.elts)))

    def _Dict(self, node: ast.Dict) -> Any:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            made.update(self.pairs(value) if key is None else [(self.key(self.evaluate(key)), self.evaluate(value))])
        return made

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return self.do(node, self.do(node, getattr, "", "join"), tuple(self.spread(node.values)))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        if node.conversion in _CONVERSIONS:
            value = self.do(node, _CONVERSIONS[node.conversion], value)
        return self.do(node, format, value, "" if node.format_spec is None else self.evaluate(node.format_spec))

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.closure(node)

    def _Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), self.spread(node.args)
        kwargs: dict[str, Any] = {}
        for each in node.keywords:
            pairs = [(each.arg, self.evaluate(each.value))] if each.arg else self.pairs(each.value)
            kwargs = dict(**kwargs, **dict(pairs))  # which refuses a keyword that is given twice
        if is_ref(function, Sort.FIXED) and function.target_ is super and not args and self.frame.first:
            args = [self.frame.load("__class__"), self.frame.load(self.frame.first)]
        if node is self.frame.stored and is_ref(function, Sort.FIXED) and function.target_ in TRUTHS:
            self.at(node)
            answer = self.tracer.operate(TRUTHS[function.target_], function.target_, args, kwargs)
            return answer if type(answer) is bool else Truth(answer)
        return self.do(node, function, *args, **kwargs)

    def generate(self, node: Any, element: Callable[["Evaluator"], Any]) -> Iterator[Any]:
        targets = frozenset(bound_by(each.target for each in node.generators))
        frame = StackFrame(Scope(targets, frozenset(), frozenset()), self.frame.surroundings, self.frame)
        inner = type(self)(self.tracer, frame)

        def nest(clauses: list[ast.comprehension], iterable: Any) -> Iterator[Any]:
            for item in inner.rounds(clauses[0].iter, iterable, MOST_OVER_ITEMS):
                inner.assign(clauses[0].target, item)
                if all(map(inner.holds, clauses[0].ifs)):
                    yield from nest(clauses[1:], inner.evaluate(clauses[1].iter)) if clauses[1:] else [element(inner)]

        return nest(node.generators, self.evaluate(node.generators[0].iter))

    def _GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp) -> Any:
        return self.generate(node, lambda inner: inner.evaluate(node.elt))

    def _ListComp(self, node: ast.ListComp) -> Any:
        return list(self._GeneratorExp(node))

    def _SetComp(self, node: ast.SetComp) -> Any:
        items = list(self._GeneratorExp(node))
        is_of_shapes = all(type(each) is tuple and self.tracer.is_static(each) for each in items)
        if self.is_library and is_of_shapes and self.tracer.varies(items):
            return libraries.DistinctShapes(self.tracer, items)
        return set(map(self.key, items))

    def _DictComp(self, node: ast.DictComp) -> Any:
        return dict(
            self.generate(node, lambda inner: (inner.key(inner.evaluate(node.key)), inner.evaluate(node.value)))
        )
