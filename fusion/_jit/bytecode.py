"""The few facts about a function's code that tracing needs."""

import builtins
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PASSING = ("EXTENDED_ARG", "PUSH_NULL", "CACHE")
_GLOBAL_ACCESSES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
# Through these, code reaches objects behind our backs.
_REFLECTIVE = {"globals", "eval", "exec", "vars", "__globals__", "__dict__", "__class__", "__closure__", "__code__"}
_FILE_METHODS = {"tofile", "dump"}  # of arrays and NumPy's scalars
# Compiled methods that write into an array, always or when given `out`. A call of a method cannot be intercepted,
# and these would refuse a stand-in or take it for a list.
_FILLING_METHODS = {"shuffle", "readinto", "readinto1", "recv_into"}
_METHODS_WITH_OUT = {"random", "standard_normal", "standard_exponential", "standard_gamma", "permuted"}


class Facts(NamedTuple):
    """About a function, and the functions that are defined inside it."""

    needs_real_globals: bool
    reflects: bool
    writes_files: bool
    catches_errors: bool
    loops: bool
    may_retry_forever: bool  # it has a loop, and a handler that catches even the end of an attempt
    matches_patterns: bool
    compares_identity: bool
    compares_variables: bool  # by identity, as in `if converted is x`, rather than with a constant or a name
    may_identify_numbers: bool  # as in `if fill is np.nan`
    names: frozenset[str]  # of globals and attributes
    global_names: frozenset[str]
    rebound_cells: frozenset[str]
    called_cells: frozenset[str]  # with which nothing else is done
    filling_methods: frozenset[str]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def facts(code: CodeType) -> Facts:
    codes = list(_with_nested(code))
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    operations = [instruction.opname for instruction in instructions]
    names = frozenset(name for each in codes for name in each.co_names)
    rebound = frozenset(each.argval for each in instructions if each.opname in ("STORE_DEREF", "DELETE_DEREF"))
    binds_globals = not {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"}.isdisjoint(operations)
    catches_all = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(operations) or "BaseException" in names
    loops = any("BACKWARD" in name and name != "JUMP_BACKWARD_NO_INTERRUPT" for name in operations)
    return Facts(
        needs_real_globals=binds_globals or not names.isdisjoint({"globals", "eval", "exec"}),
        reflects=not names.isdisjoint(_REFLECTIVE),
        writes_files=not names.isdisjoint(_FILE_METHODS),
        catches_errors=operations.count("PUSH_EXC_INFO") > operations.count("WITH_EXCEPT_START"),
        loops=loops,
        may_retry_forever=catches_all and loops,
        matches_patterns=not {"MATCH_SEQUENCE", "MATCH_MAPPING", "MATCH_CLASS"}.isdisjoint(operations),
        compares_identity="IS_OP" in operations,
        compares_variables=any(
            second == "IS_OP" and first.startswith(("LOAD_FAST", "LOAD_DEREF", "CALL"))
            for first, second in itertools.pairwise(operations)
        ),
        may_identify_numbers=not names.isdisjoint({"is_", "is_not"})
        or any(
            second.opname == "IS_OP" and _may_load_number(first) for first, second in itertools.pairwise(instructions)
        ),
        names=names,
        global_names=frozenset(each.argval for each in instructions if each.opname in _GLOBAL_ACCESSES),
        rebound_cells=rebound,
        called_cells=frozenset(code.co_freevars) - rebound - _cells_used_as_values(codes),
        filling_methods=_filling_methods(codes, instructions),
    )


def _may_load_number(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_GLOBAL":
        return not isinstance(getattr(builtins, instruction.argval, None), type)
    return instruction.opname != "LOAD_CONST" or type(instruction.argval) in (int, float)


def _cells_used_as_values(codes: list[CodeType]) -> set[str]:
    return {
        each.argval
        for code in codes
        for each in dis.get_instructions(code)
        if each.opname == "LOAD_DEREF" and _uses(code, id(code)).get(each.offset) != "call"
    }


def _filling_methods(codes: list[CodeType], instructions: list[dis.Instruction]) -> frozenset[str]:
    last_attributes = frozenset(
        each.argval
        for each, following in itertools.pairwise(instructions)
        if each.opname in _ATTRIBUTE_LOADS and following.opname not in _ATTRIBUTE_LOADS
    )
    passes_out = any(type(keywords) is tuple and "out" in keywords for code in codes for keywords in code.co_consts)
    return last_attributes & (_FILLING_METHODS | _METHODS_WITH_OUT if passes_out else _FILLING_METHODS)


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType, identity: int) -> dict[int, str]:
    """By offset, what is done next with the value that an instruction loads. Equal code may differ in its positions."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PASSING]
    calls = {each.positions for each in instructions if each.opname.startswith("CALL")}
    # A call begins in the source where its callee does, and nothing else that begins there comes between them.
    enclosing: dict[tuple[object, object], dis.Positions] = {}
    uses: dict[int, str] = {}
    for following, each in itertools.pairwise(reversed(instructions)):
        if following.positions and following.positions.col_offset is not None:
            enclosing[following.positions.lineno, following.positions.col_offset] = following.positions
        # A specialised instruction may report any of the cache entries that follow it as the frame's position.
        where, offsets = each.positions, range(each.offset, following.offset, 2)
        if following.opname in _ATTRIBUTE_LOADS:
            uses |= dict.fromkeys(offsets, "attribute")
        elif each.opname == "IMPORT_FROM":
            uses |= dict.fromkeys(offsets, "import")
        elif where and enclosing.get((where.lineno, where.col_offset)) in calls:
            uses |= dict.fromkeys(offsets, "call")
    return uses


def use_of_load(depth: int) -> str:
    """The use that the frame `depth` above the caller makes of its load: "call", "attribute", "import" or "value"."""
    frame = sys._getframe(depth + 1)
    return _uses(frame.f_code, id(frame.f_code)).get(frame.f_lasti, "value")


def is_importing(depth: int) -> bool:
    """Whether the frame `depth` above the caller is at an import statement."""
    frame = sys._getframe(depth + 1)
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]
