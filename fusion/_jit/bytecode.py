"""The few facts about a function's code that tracing needs."""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PASSING = ("EXTENDED_ARG", "PUSH_NULL", "CACHE")
# Through these, code reaches objects behind our backs.
_REFLECTIVE = {"globals", "eval", "exec", "vars", "__globals__", "__dict__", "__class__", "__closure__", "__code__"}


class Facts(NamedTuple):
    """About a function, and the functions that are defined inside it."""

    needs_real_globals: bool
    reflects: bool
    catches_errors: bool
    compares_identity: bool
    names: frozenset[str]
    rebound_cells: frozenset[str]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def facts(code: CodeType) -> Facts:
    instructions = [instruction for each in _with_nested(code) for instruction in dis.get_instructions(each)]
    operations = [instruction.opname for instruction in instructions]
    names = frozenset(name for each in _with_nested(code) for name in each.co_names)
    return Facts(
        needs_real_globals=not {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"}.isdisjoint(operations)
        or not names.isdisjoint({"globals", "eval", "exec"}),
        reflects=not names.isdisjoint(_REFLECTIVE),
        catches_errors=operations.count("PUSH_EXC_INFO") > operations.count("WITH_EXCEPT_START"),
        compares_identity="IS_OP" in operations,
        names=names,
        rebound_cells=frozenset(i.argval for i in instructions if i.opname in ("STORE_DEREF", "DELETE_DEREF")),
    )


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType, identity: int) -> dict[int, str]:
    """By offset, what is done next with the value that an instruction loads. Equal code may differ in its positions."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PASSING]
    calls: dict[tuple[object, object], int] = {}
    for each in instructions:
        if each.opname.startswith("CALL") and each.positions and each.positions.col_offset is not None:
            calls[each.positions.lineno, each.positions.col_offset] = each.offset
    uses: dict[int, str] = {}
    for each, following in itertools.pairwise(instructions):
        # A specialised instruction may report any of the cache entries that follow it as the frame's position.
        where, offsets = each.positions, range(each.offset, following.offset, 2)
        if following.opname in _ATTRIBUTE_LOADS:
            uses |= dict.fromkeys(offsets, "attribute")
        elif where and calls.get((where.lineno, where.col_offset), -1) > each.offset:
            # A call begins in the source where its callee does. So does `table[key](x)`, but a table is not callable.
            uses |= dict.fromkeys(offsets, "call")
    return uses


def use_of_load(depth: int) -> str:
    """ "call", "attribute" or "value": what the frame `depth` above the caller does with what it is loading."""
    frame = sys._getframe(depth + 1)
    return _uses(frame.f_code, id(frame.f_code)).get(frame.f_lasti, "value")


def is_importing(depth: int) -> bool:
    """Whether the frame `depth` above the caller is at an import statement."""
    frame = sys._getframe(depth + 1)
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]
