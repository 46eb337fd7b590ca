"""Writes sizes, and the conditions on them, as Python."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fusion.core.ledger import Condition, SizeLedger
from fusion.core.sizes import Later, Size, parts_of, varies


def formula(size: Size, spell: Callable[[Size], str] | None = None) -> str:
    """In terms of the variables, or of what `spell` calls the size's operands."""
    texts = [_number(each, spell or formula) for each in size.operands]
    if size.template:
        return f"({size.template.format(*texts)})" if texts else size.template
    factors = iter(texts)
    terms = [
        " * ".join([*[str(scale)] * (scale != 1 or not monomial), *(next(factors) for _ in monomial)])
        for monomial, scale in size.terms
    ]
    return f"({' + '.join(terms)})"


def expression(value: Any, name: Callable[[Any], str], spell: Callable[[Size], str] = formula) -> str:
    """For a value that may hold sizes. `name` gives a name to what holds none."""
    kind = type(value)
    if kind is Size:
        return spell(value)
    if not varies(value):
        return repr(value) if kind is int else name(value)
    function, parts = (value.function, value.args) if kind is Later else (kind, parts_of(value))
    items = "".join(f"{expression(part, name, spell)}, " for part in parts)
    return f"({items})" if kind is tuple else f"{name(function)}({items})"


def label(size: Size) -> str:
    """Its variable in the lines of `checks`."""
    return f"z{size.serial}" if size.operands else size.template


def checks(ledger: SizeLedger, otherwise: str, wanted: Iterable[Size] = ()) -> list[str]:
    """Lines that return `otherwise` unless the variables meet the conditions, and that set the labels of `wanted`.

    No condition can be added afterwards.
    """
    ledger.is_closed = True
    pending = list(wanted)

    def spell(size: Size) -> str:
        pending.append(size)
        return label(size)

    tests: defaultdict[int, list[str]] = defaultdict(list)  # each follows the last size that it needs
    for serial, condition in ledger.conditions.items():
        if test := _test(label(ledger.sizes[serial]), condition):
            pending.append(ledger.sizes[serial])
            tests[serial].append(test)
    for template, operands, outcome in ledger.outcomes:
        test = template.format(*(_number(each, spell) for each in operands))
        tests[max(each.serial for each in operands if type(each) is Size)].append(test if outcome else f"not {test}")
    formulas: dict[int, str] = {}
    while pending:
        if (size := pending.pop()).serial not in formulas:
            formulas[size.serial] = formula(size, spell)
    lines = []
    for serial, text in sorted(formulas.items()):
        lines += [f"z{serial} = {text}"] * bool(ledger.sizes[serial].operands)
        lines += [f"if not ({test}): return {otherwise}" for test in tests[serial]]
    return lines


def _number(number: Any, spell: Callable[[Size], str]) -> str:
    if type(number) is Size:
        return spell(number)
    return f"({number!r})" if type(number) is not float or math.isfinite(number) else f"float('{number}')"


def _test(variable: str, condition: Condition) -> str:
    low, high = condition.low, condition.high
    tests = [f"{low} <= {variable}"] * (low > -math.inf) + [f"{variable} <= {high}"] * (high < math.inf)
    tests += [f"{variable} != {each}" for each in sorted(condition.excluded) if low <= each <= high]
    return " and ".join(tests)
