"""Which variables a piece of syntax binds and reads."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusion._jit.source import Definition, body_of

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_INNER: dict[type, str] = {**dict.fromkeys((*FUNCTIONS, ast.ClassDef), "body"), ast.comprehension: "target"}


class Scope(NamedTuple):
    locals: frozenset[str]
    globals: frozenset[str]  # those that are declared so
    nonlocals: frozenset[str]


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all beneath them, but for the bodies of functions and classes, and a comprehension's targets."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        inner = _INNER.get(type(node), "ctx")
        for field in node._fields:
            if type(value := None if field == inner else getattr(node, field, None)) is list:
                stack += [each for each in value if isinstance(each, ast.AST)]
            elif isinstance(value, ast.AST):
                stack.append(value)


def bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that they assign or delete."""
    names: set[str | None] = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(name := getattr(node, "name", None), str):  # definitions, handlers and patterns
            names.add(name)
    return {name for name in names if name is not None}


def mentioned_in(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that must be bound for them to run, and perhaps more."""
    names = set()
    for node in (each for root in nodes for each in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            names.update(node.names)
    return names


def parameters_of(definition: Definition) -> list[str]:
    given = definition.args
    return [
        each.arg for each in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if each
    ]


@functools.lru_cache(maxsize=4096)
def scope_of(definition: Definition) -> Scope:
    body = body_of(definition)
    nodes = list(own_nodes(body))
    outer = [
        {name for node in nodes if type(node) is kind for name in node.names} for kind in (ast.Global, ast.Nonlocal)
    ]
    return Scope(frozenset(bound_by(body).union(parameters_of(definition)).difference(*outer)), *map(frozenset, outer))


def waits_for_warning(statement: ast.Try | ast.TryStar) -> bool:
    """Whether a handler names a class of warning, which NumPy raises if a filter says so."""
    kinds = [node for handler in statement.handlers if handler.type for node in ast.walk(handler.type)]
    return any(getattr(node, "id", getattr(node, "attr", "")).endswith("Warning") for node in kinds)
