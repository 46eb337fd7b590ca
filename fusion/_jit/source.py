"""The syntax tree of a running function, and the way back from a tree to a code object."""

import __future__

import ast
import bisect
import collections
import copy
import functools
import inspect
import io
import itertools
import linecache
import operator
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda

_FUTURES = functools.reduce(
    operator.or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names)
) & ~(inspect.CO_NESTED | inspect.CO_GENERATOR)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NAMED: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class _File(NamedTuple):
    """In parts that each end with a function or a class, after so many lines.

    The whole tree is not kept: one of SciPy's files cost the collector of cycles a third of a second.
    """

    lines: list[str]
    cuts: list[int]
    imports: list[ast.stmt]


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """The source of a plain function, if it can be found and still compiles to this code. Private names are spelled
    out as Python mangles them."""
    if code.co_flags & _SUSPENDS:
        return None
    linecache.lazycache(code.co_filename, namespace)
    return _definition(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _definition(code: CodeType, filename: str) -> Definition | None:
    linecache.checkcache(filename)
    file = _outline("".join(linecache.getlines(filename)))
    part = max(1, bisect.bisect_left(file.cuts, code.co_firstlineno, hi=len(file.cuts) - 1))
    start, stop = file.cuts[part - 1 : part + 1]
    for found in _found(_parsed("\n" * start + "".join(file.lines[start:stop])), code.co_name, code.co_firstlineno):
        # A call of a module's function compiles differently if the same file or notebook cell imports that module.
        if any(_essence(compiled(found, code, imports=each)) == _essence(code) for each in (file.imports, [])):
            return _mangled(found, code.co_qualname)
    return None


@functools.lru_cache(maxsize=32)
def _outline(text: str) -> _File:
    body, lines = _parsed.__wrapped__(text), io.StringIO(text, newline="").readlines()
    ends = [each.end_lineno or 0 for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    imports: list[ast.stmt] = [each for each in _in_scope(body) if isinstance(each, ast.Import | ast.ImportFrom)]
    imports = [each for each in imports if getattr(each, "module", "") != "__future__"]
    return _File(lines, [0, *ends, len(lines)] if body else [0, 0], imports)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _found(body: list[ast.stmt], name: str, line: int) -> Iterator[Definition]:
    """The definitions with this name and first line. A file may be long, so only what spans the line is searched."""
    queue: collections.deque[Any] = collections.deque(body)
    while queue:
        node = queue.popleft()
        first = min([getattr(node, "lineno", 0), *(each.lineno for each in getattr(node, "decorator_list", ()))])
        if isinstance(node, ast.stmt) and not first <= line <= (node.end_lineno or line):
            continue
        if isinstance(node, Definition) and (getattr(node, "name", "<lambda>"), first) == (name, line):
            yield node
        queue += ast.iter_child_nodes(node)


def _in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (*_SCOPES, ast.expr)):
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _essence(code: CodeType | None) -> Any:
    if code is None:
        return None
    constants = [_essence(each) if isinstance(each, CodeType) else _constant(each) for each in code.co_consts]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, arguments


def _constant(value: Any) -> Any:
    return value if type(value) is frozenset else (type(value), hex(value) if type(value) is int else repr(value))


def compiled(
    definition: Definition, like: CodeType, more_cells: Sequence[str] = (), imports: Sequence[ast.stmt] = ()
) -> CodeType | None:
    """The code of a definition that stands where `like` stood: in the same classes and functions, with its cells."""
    statement: ast.stmt = definition if isinstance(definition, ast.FunctionDef) else ast.Expr(definition)
    outer = like.co_qualname.split(".")[:-1]
    scopes = [(name, outer[n + 1 : n + 2] == ["<locals>"]) for n, name in enumerate(outer) if name != "<locals>"]
    scopes = [(name, is_function) for name, is_function in scopes if name.isidentifier()]
    for name, is_function in reversed(scopes):
        scope: Any = ast.parse("def scope(): pass" if is_function else "class scope: pass").body[0]
        scope.name, scope.body, statement = name, [statement], scope
    holder: Any = ast.parse("def holder(): pass").body[0]
    cells = [*like.co_freevars, *more_cells]
    holder.args.args = [ast.arg(name) for name in cells]
    outermost = getattr(statement, "name", None)  # which is kept out of the qualified names, and is no cell
    holder.body = [ast.Global([outermost]), statement] if outermost and outermost not in cells else [statement]
    module = ast.Module([*imports, holder], [])
    _locate(holder, 1, 0, 1, 0)
    try:
        code: CodeType = compile(module, like.co_filename, "exec", like.co_flags & _FUTURES, dont_inherit=True)
    except SyntaxError:
        return None
    for _ in range(len(scopes) + 2):
        code = [each for each in code.co_consts if isinstance(each, CodeType)][-1]
    return code


def _locate(node: ast.AST, *place: int) -> None:
    """As `ast.fix_missing_locations`, in a third of its time."""
    fields = vars(node)
    if "end_col_offset" in fields and fields["end_col_offset"] is not None:
        place = fields["lineno"], fields["col_offset"], fields["end_lineno"], fields["end_col_offset"]
    elif node._attributes:
        fields["lineno"], fields["col_offset"], fields["end_lineno"], fields["end_col_offset"] = place
    for name in node._fields:
        value = fields.get(name)
        for each in value if type(value) is list else (value,):
            if isinstance(each, ast.AST) and each._fields + each._attributes:
                _locate(each, *place)


def _mangled(definition: Definition, qualified_name: str) -> Definition:
    parts = qualified_name.split(".")
    classes = [name for name, following in itertools.pairwise(parts) if "<locals>" not in (name, following)]
    owner = classes[-1].lstrip("_") if classes else ""
    names = (getattr(node, _NAMED[type(node)]) for node in ast.walk(definition) if type(node) in _NAMED)
    if not owner or not any(map(_is_private, names)):
        return definition
    definition = copy.deepcopy(definition)
    stack: list[ast.AST] = [definition]
    while stack:
        node = stack.pop()
        if (field := _NAMED.get(type(node))) and _is_private(name := getattr(node, field)):
            setattr(node, field, f"_{owner}{name}")
        if not isinstance(node, ast.ClassDef):
            stack += ast.iter_child_nodes(node)
    return definition


def _is_private(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.FunctionDef):
        return definition.body
    return [ast.copy_location(ast.Return(definition.body), definition.body)]
