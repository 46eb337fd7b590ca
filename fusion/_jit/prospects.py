"""Whether a library's function is worth its driver. That is learnt from the first call that each site makes of it."""

from collections.abc import Callable
from typing import Any

from fusion._jit import costs


class Prospect:
    """What the driver of a library's function gained the first time that one site called it."""

    __slots__ = ("_worth", "callees", "gain", "is_tried", "trial")

    def __init__(self) -> None:
        self.is_tried = False
        self.trial: Callable[[], Any] = lambda: None  # a weak reference to what lives while that call runs
        self.gain = 0.0  # by its own sites
        self.callees: list[Prospect] = []  # one for each call
        self._worth: float | None = None

    @property
    def worth(self) -> float:
        """What a later call gains, in which the callees that did not pay run as written."""
        if self._worth is None and self.trial() is None:
            self._worth = 0  # in a recursion
            worth = self.gain - costs.COLD * costs.ENTRY + sum(each.worth for each in self.callees)
            self._worth, self.callees = worth if worth > costs.LEAST_GAIN_IN_LIBRARY else 0, []
        return self._worth or 0
