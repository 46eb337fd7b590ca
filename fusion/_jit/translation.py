"""What a region asks of `_interop` once it meets a Series, a DataFrame, a DataArray or a Dask array."""

from collections.abc import Callable
from typing import Any, Protocol

from fusion._jit.values import Ref


class Translator(Protocol):
    """Turns one region's operations on labelled arrays into operations on their data."""

    @property
    def has_tasks(self) -> bool:
        """Whether it has fused work that the library runs later, and that pays."""

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The stand-in for the outcome, or `MISSING` if the call is none of the library's."""

    def describe(self, value: Ref, describe: Callable[[Any], str]) -> str:
        """The replay's expression for a result, given a way to get that of its data."""

    def finish(self) -> None:
        """All results have been described."""

    def spec_of(self, value: Ref) -> Any: ...

    def explanations(self) -> list[Any]:
        """One for each of the tasks."""


TRANSLATORS: list[Callable[[Any], Translator]] = []  # the one that there is, made for each tracer
