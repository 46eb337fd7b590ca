"""What a piece that runs as written could do with arrays, judged by its syntax and the values of its operands."""

import ast
import collections
import functools
import io
import itertools
import sys
import time
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusion._array.array import Array
from fusion._array.operands import is_foreign
from fusion._array.qarray import QArray
from fusion._jit import purity
from fusion._jit.objects import class_attribute
from fusion._jit.scopes import FUNCTIONS, mentioned_in
from fusion._jit.splitting import Piece, head_of

_COLLECTIONS = (list, dict, collections.deque, collections.OrderedDict, collections.defaultdict)
_KEEPING_METHODS = ("append", "appendleft", "insert", "pop", "popleft", "clear", "setdefault")
_BLIND = (np.random.Generator, np.random.RandomState, io.IOBase, str)  # their methods see only their arguments
_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time)
_ITERATED: tuple[Any, ...] = ({}.items(), {}.keys(), {}.values(), iter(range(1)), iter([]), iter(()))
_UNWATCHED = (range, tuple, str, int, *_COLLECTIONS, *map(type, _ITERATED))
_RUNNING_CODE = (ast.Call, ast.Attribute, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_MOST_LOOKED_AT = 64  # items of a container


@functools.lru_cache(maxsize=4096)
def _syntax(piece: Piece) -> tuple[set[str], bool]:
    """The names in its head, and whether that may run other code. Each step of a loop on a device asks again."""
    head = head_of(piece.node)
    return mentioned_in(head), any(isinstance(each, _RUNNING_CODE) for part in head for each in ast.walk(part))


def operands_of(pieces: Iterable[Piece], variables: dict[str, Any]) -> list[Any]:
    """Those of their heads."""
    return [variables[name] for piece in pieces for name in _syntax(piece)[0] if name in variables]


def callee_of(piece: Piece, variables: dict[str, Any]) -> Any:
    value = getattr(piece.node, "value", None)
    return variables.get(value.func.id) if isinstance(value, ast.Call) and isinstance(value.func, ast.Name) else None


def only_keeps(piece: Piece, variables: dict[str, Any]) -> bool:
    """Whether it does no more with its operands than to store them, or let go of them."""
    node, callee = piece.node, callee_of(piece, variables)
    if type(callee) is types.BuiltinMethodType and type(callee.__self__) in _COLLECTIONS:
        return callee.__name__ in _KEEPING_METHODS
    if isinstance(node, (*FUNCTIONS, ast.Global, ast.Nonlocal)) or isinstance(getattr(node, "value", None), ast.Lambda):
        return not getattr(node, "decorator_list", ()) and not any(type(each) is ast.Call for each in _defaults(node))
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Name | ast.Constant):
        return False
    target = node.targets[0]
    owner: Any = type(variables.get(getattr(getattr(target, "value", None), "id", "")))
    if isinstance(target, ast.Attribute):
        is_hooked = type(class_attribute(owner, target.attr)) in (property, types.GetSetDescriptorType)
        return not is_hooked and owner.__setattr__ in (object.__setattr__, types.SimpleNamespace.__setattr__)
    return isinstance(target, ast.Name) or (isinstance(target, ast.Subscript) and owner in _COLLECTIONS)


def _defaults(node: Any) -> list[ast.AST]:
    arguments = getattr(getattr(node, "value", node), "args", None)
    return [] if arguments is None else list(ast.walk(arguments))


def is_blind(piece: Piece, variables: dict[str, Any]) -> bool:
    """Whether it cannot look at any array's elements, neither its operands' nor those that it might find."""
    node, callee = piece.node, callee_of(piece, variables)
    if only_keeps(piece, variables) or isinstance(node, ast.For):  # a loop's items are watched
        return True
    others = [each for each in operands_of([piece], variables) if each is not callee]
    if callee is None:
        is_plain = isinstance(node, ast.Assign | ast.AugAssign | ast.If | ast.While | ast.Try | ast.Assert)
        names, runs_code = _syntax(piece)
        return is_plain and not runs_code and names <= variables.keys() and all(map(_is_inert, others))
    if callee is print:
        return isinstance(sys.stdout, io.IOBase) and all(_is_inert(x) or isinstance(x, io.IOBase) for x in others)
    is_builtin = type(callee) is not types.MethodType or type(callee.__func__) is not types.FunctionType
    is_known = id(callee) in purity.COMPUTING or callee in _CLOCKS or isinstance(getattr(callee, "__self__", 0), _BLIND)
    return is_builtin and is_known and all(map(_is_inert, others))


def _is_inert(value: Any) -> bool:
    return purity.is_constant(value) or purity.is_plain(value)


def is_watched(iterable: Any) -> bool:
    """Whether asking it for its next item might look at an array."""
    if type(iterable) in (enumerate, zip):
        return any(map(is_watched, iterable.__reduce__()[1]))
    return type(iterable) not in _UNWATCHED


def works_on_arrays(piece: Piece, variables: dict[str, Any]) -> bool:
    """Whether it does array work that is no kernel."""
    callee = callee_of(piece, variables)
    is_ours = purity.package_of(callee) == "fusion" or id(callee) in purity.ARRANGING - purity.COMPUTING
    if piece.inner or is_ours or isinstance(piece.node, ast.Raise | ast.Delete) or only_keeps(piece, variables):
        return False
    operands = [*operands_of([piece], variables), getattr(callee, "__self__", None)]
    return any(map(_holds_array, operands))


def _holds_array(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = itertools.islice(value.values() if type(value) is dict else value, _MOST_LOOKED_AT)
        return any(type(each) not in (list, tuple, dict) and _holds_array(each) for each in items)
    return bool(value.shape) if isinstance(value, np.ndarray | Array | QArray) else is_foreign(value)
