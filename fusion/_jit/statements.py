"""Runs the user's statements and functions on stand-ins.

An error ends the region, and the statement then raises it as written. Only a library catches one, and only if the
guards make it certain.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusion._jit.expressions import MOST_IN_LOOP, MOST_OVER_ITEMS, OPERATORS, Evaluator, StackFrame
from fusion._jit.libraries import WarningState
from fusion._jit.obstacles import Cause, foreseen, is_foreseen
from fusion._jit.recorder import ArrayRecorder
from fusion._jit.scopes import parameters_of, scope_of, waits_for_warning
from fusion._jit.source import Definition, body_of
from fusion._jit.values import IN_PLACE, MISSING
from fusion.core import float_errors

_IN_PLACE_FORM = {plain: in_place for in_place, plain in IN_PLACE.items()}
_MOST_IN_PLAIN_RECURSION = 8  # of work, before it has met an array


class Jump(NamedTuple):
    """How a block was left early: by a `return`, a `break` or a `continue`."""

    statement: type
    value: Any = None


class ErrorState:
    """Stands for `np.errstate(...)`."""

    def __init__(self, tracer: ArrayRecorder, **settings: Any) -> None:
        self.tracer, self.settings = tracer, {key: tracer.pin(value) for key, value in settings.items()}
        if float_errors.asks(self.settings) or "call" in settings:
            tracer.give_up("floating-point errors are asked for, and kernels report none")

    def __enter__(self) -> None:
        self.outer = self.tracer.error_handling
        self.tracer.error_handling = ({} if "all" in self.settings else self.outer) | self.settings

    def __exit__(self, *error: object) -> None:
        self.tracer.error_handling = self.outer


class Closure:
    """A function that the region defines."""

    def __init__(
        self, tracer: ArrayRecorder, definition: Definition, frame: StackFrame, defaults: dict[Any, Any]
    ) -> None:
        self.tracer, self.definition, self.frame, self.defaults = tracer, definition, frame, defaults

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        frame = StackFrame(scope_of(self.definition), self.frame.surroundings, self.frame)
        return run_function(self.tracer, self.definition, frame, self.defaults.__getitem__, args, kwargs)


@functools.lru_cache(maxsize=4096)
def _signature(definition: Definition) -> inspect.Signature:
    """Each parameter's default is its key for `Surroundings.default`."""
    given, kinds = definition.args, inspect.Parameter
    positional = [(each, kinds.POSITIONAL_ONLY) for each in given.posonlyargs]
    named = [*positional, *((each, kinds.POSITIONAL_OR_KEYWORD) for each in given.args)]
    return inspect.Signature(
        [
            *(kinds(each.arg, kind, default=n) for n, (each, kind) in enumerate(named, -len(named))),
            *([kinds(given.vararg.arg, kinds.VAR_POSITIONAL)] if given.vararg else []),
            *(kinds(each.arg, kinds.KEYWORD_ONLY, default=each.arg) for each in given.kwonlyargs),
            *([kinds(given.kwarg.arg, kinds.VAR_KEYWORD)] if given.kwarg else []),
        ]
    )


def bind(definition: Definition, default: Callable[[Any], Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The values of a function's parameters."""
    signature = _signature(definition)
    values = dict(signature.bind(*args, **kwargs).arguments)
    for name, each in signature.parameters.items():
        if name not in values:
            is_rest = each.default is each.empty
            values[name] = ({} if each.kind is each.VAR_KEYWORD else ()) if is_rest else default(each.default)
    return values


def run_function(
    tracer: ArrayRecorder,
    definition: Definition,
    frame: StackFrame,
    default: Callable[[Any], Any],
    args: Any,
    kwargs: Any,
) -> Any:
    frame.values = bind(definition, default, args, kwargs)
    frame.first = next(iter(parameters_of(definition)), None)
    place = tracer.node, tracer.line
    is_outermost = definition not in tracer.calls
    start = tracer.calls.setdefault(definition, tracer.work)
    if tracer.work - start > (MOST_OVER_ITEMS if tracer.largest > 1 else _MOST_IN_PLAIN_RECURSION):
        tracer.give_up("a long recursion stays in Python, and its steps are compiled")
    jump = Interpreter(tracer, frame).run(body_of(definition))
    if is_outermost:
        del tracer.calls[definition]
    tracer.node, tracer.line = place[0], place[1] or tracer.line
    return None if jump is None else jump.value


class Interpreter(Evaluator):
    def closure(self, definition: Definition) -> Closure:
        given = definition.args
        defaults: dict[Any, Any] = dict(enumerate(map(self.evaluate, given.defaults), -len(given.defaults)))
        keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        defaults |= {each.arg: self.evaluate(value) for each, value in keywords if value is not None}
        return Closure(self.tracer, definition, self.frame, defaults)

    def run(self, body: Sequence[ast.stmt]) -> Jump | None:
        for node in body:
            self.at(node)
            self.tracer.work += 1 if self.is_library else 1 / 16  # it has more guards, and its source is to be found
            self.tracer.library_statements += self.is_library
            if (jump := getattr(self, f"_{type(node).__name__}", self.unknown)(node)) is not None:
                return jump  # type: ignore[no-any-return]
        return None

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Global = _Nonlocal = _Pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target, update = node.target, _IN_PLACE_FORM[OPERATORS[type(node.op)]]
        if isinstance(target, ast.Name):
            return self.assign(target, self.do(node, update, self._Name(target), self.evaluate(node.value)))
        owner = self.evaluate(target.value)
        is_item = isinstance(target, ast.Subscript)
        key = self.evaluate(target.slice) if isinstance(target, ast.Subscript) else target.attr
        old = self.do(target, operator.getitem if is_item else getattr, owner, key)
        new = self.do(node, update, old, self.evaluate(node.value))
        self.do(target, operator.setitem if is_item else setattr, owner, key, new)
        return None

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._Name(target)
                self.frame.store(target.id, MISSING)
            elif isinstance(target, ast.Subscript):
                self.do(target, operator.delitem, self.evaluate(target.value), self.evaluate(target.slice))
            else:
                self.unknown(node)

    def _Return(self, node: ast.Return) -> Jump:
        return Jump(ast.Return, self.evaluate(node.value))

    def _Break(self, node: ast.Break | ast.Continue) -> Jump:
        return Jump(type(node))

    _Continue = _Break

    def _Raise(self, node: ast.stmt) -> None:
        self.at(node)
        self.tracer.give_up("an exception is raised", cause=Cause.PYTHON if self.tracer.handlers else Cause.ERROR)

    def _Assert(self, node: ast.Assert) -> None:
        if not sys.flags.optimize and not self.holds(node.test):
            self._Raise(node)

    def _If(self, node: ast.If) -> Jump | None:
        return self.run(node.body if self.holds(node.test) else node.orelse)

    def _For(self, node: ast.For) -> Jump | None:
        for item in self.rounds(node, self.evaluate(node.iter)):
            self.assign(node.target, item)
            if (jump := self.run(node.body)) is not None and jump.statement is not ast.Continue:
                return None if jump.statement is ast.Break else jump
        return self.run(node.orelse)

    def _While(self, node: ast.While) -> Jump | None:
        for _ in self.rounds(node, iter(int, 1), MOST_IN_LOOP):
            if not self.holds(node.test):
                break
            if (jump := self.run(node.body)) is not None and jump.statement is not ast.Continue:
                return None if jump.statement is ast.Break else jump
        return self.run(node.orelse)

    def _Try(self, node: ast.Try) -> Jump | None:
        if waits_for_warning(node):
            self.tracer.give_up("a warning is waited for, and kernels give none")
        handlers, calls = self.tracer.handlers, dict(self.tracer.calls)
        self.tracer.handlers += bool(node.handlers)
        try:
            jump, sequel = self.run(node.body), node.orelse
        except Exception as error:
            if not self.is_library or not is_foreseen(error) or (handler := self._handler(node, error)) is None:
                if node.finalbody or (node.handlers and not self.is_library):
                    foreseen(error, False)  # no handler further out may catch it: this one had its say first
                raise
            jump, sequel, self.tracer.calls = None, handler.body, calls
        self.tracer.handlers = handlers
        jump = jump or self.run(sequel)
        return self.run(node.finalbody) or jump

    def _handler(self, node: ast.Try, error: Exception) -> ast.ExceptHandler | None:
        for each in node.handlers:
            if each.type is None or isinstance(error, self.tracer.lower(self.evaluate(each.type))):
                return self.unknown(each) if each.name else each
        return None

    def _With(self, node: ast.With) -> Jump | None:
        with contextlib.ExitStack() as stack:
            for each in node.items:
                manager = self.evaluate(each.context_expr)
                if type(manager) not in (ErrorState, WarningState, contextlib.nullcontext):
                    self.tracer.give_up("a context manager is entered")
                entered = stack.enter_context(manager)
                if each.optional_vars is not None:
                    self.assign(each.optional_vars, entered)
            return self.run(node.body)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = self.spread(node.decorator_list)
        function = self.closure(node)
        for decorator in reversed(decorators):
            function = self.do(node, decorator, function)
        self.frame.store(node.name, function)

    def module(self, name: str | None) -> Any:
        if name not in sys.modules:
            self.tracer.require(f"{name!r} not in {self.tracer.script.name(sys.modules)}")
            self.tracer.give_up(f"{name} is imported")
        return self.tracer.read(f"{self.tracer.script.name(sys.modules)}[{name!r}]", sys.modules[name or ""])

    def _Import(self, node: ast.Import) -> None:
        for each in node.names:
            module, package = self.module(each.name), each.name.partition(".")[0]
            self.frame.store(each.asname or package, module if each.asname else self.module(package))

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        package = self.frame.surroundings.function.__globals__.get("__package__")
        module = self.module(importlib.util.resolve_name("." * node.level + (node.module or ""), package))
        for each in node.names:
            self.frame.store(each.asname or each.name, self.do(node, getattr, module, each.name))
