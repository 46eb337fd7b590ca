"""Does a piece of work on sizes once for each range of their values over which it decides alike."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from fusion.core import formulas
from fusion.core.collecting import uncollected
from fusion.core.ledger import SizeLedger, ledger_of
from fusion.core.sizes import Unhashable, pinned, sizes_in

Subject = TypeVar("Subject")
Result = TypeVar("Result")

_MOST_CASES = 64


class Cases(Generic[Subject, Result]):
    """Called with values for the `variables`, it gives `work(subject)` as that would be with those values.

    The work is done on sizes of a ledger of its own, so it leaves no condition on the subject's. What it gives becomes
    a generated function, which serves all values that meet its conditions. Threads can only cost each other a case.
    """

    def __init__(self, work: Callable[[Subject], Result], subject: Subject, variables: Sequence[str]) -> None:
        self.variables = variables
        self._work, self._subject = work, subject
        self._cases: tuple[Callable[..., Result | None], ...] = ()  # the most recent first

    def __call__(self, *values: int) -> Result:
        cases = self._cases
        for case in cases:
            if (result := case(*values)) is not None:
                if case is not cases[0]:
                    self._cases = (case, *[other for other in cases if other is not case])
                return result
        case = uncollected(self._new_case, values)
        self._cases = (case, *cases[: _MOST_CASES - 1])
        result = case(*values)
        assert result is not None
        return result

    def _new_case(self, values: Sequence[int]) -> Callable[..., Result | None]:
        ledger = SizeLedger()
        for variable, value in zip(self.variables, values, strict=True):
            ledger.variable(variable, value)
        if (outer := ledger_of(self._subject)) is not None:
            ledger.assume(outer)
        subject = ledger.adopted(self._subject)
        try:
            result = self._work(subject)
        except (Unhashable, TypeError):  # it needs real integers
            result = self._work(pinned(subject))
        namespace: dict[str, Any] = {}

        def name(kept: Any) -> str:
            namespace[label := f"k{len(namespace)}"] = kept
            return label

        # A formula may be reached before a condition that it relies on.
        checks = "".join(f"        {line}\n" for line in formulas.checks(ledger, "None", sizes_in(result)) or ["pass"])
        text = (
            f"def case({', '.join(self.variables)}):\n    try:\n{checks}"
            "    except (ArithmeticError, ValueError): return None\n"
            f"    return {formulas.expression(result, name, formulas.label)}"
        )
        exec(compile(text, "<fusion sizes>", "exec"), namespace)
        return namespace.pop("case")  # type: ignore[no-any-return]
