"""ONNX's operators as Python functions, whose signatures say what they take.

A node's inputs come by position, and its attributes by keyword, so one parameter serves an `axes` that was an attribute
in one opset and is an input in the next. A keyword `outputs` is given their number. An attribute that is annotated with
a `Literal` or with `ElementType` is checked when a model is loaded. An input's annotation says in what form it comes.
"""

import enum
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


class Form(enum.Enum):
    TENSOR = enum.auto()  # an array
    CODED = enum.auto()  # that, or a `QArray`
    KNOWN = enum.auto()  # an array, which is NumPy's own if it is a constant
    VALUES = enum.auto()  # `tolist()` of it, so it is computed beforehand
    SIZES = enum.auto()  # the same, but integers may vary from run to run
    NUMBER = enum.auto()  # one such number, and its dtype


Tensor = Any
Coded = Annotated[Any, Form.CODED]
Known = Annotated[Any, Form.KNOWN]
Values = Annotated[Any, Form.VALUES]
Sizes = Annotated[Any, Form.SIZES]
Number = Annotated[Any, Form.NUMBER]
ElementType = Annotated[Any, "an attribute that is given as a dtype"]


class Trait(enum.Flag):
    NONE = 0
    ON_SIZES = enum.auto()  # it works on NumPy's arrays of sizes, which have the dtype object
    MEASURES = enum.auto()  # it reads only the shape of its input
    GROWS = enum.auto()  # its result may be far larger than its inputs, so a kernel makes it even of known ones
    WEIGHTS = enum.auto()  # it is a product, and its function makes the right operand from the next three inputs
    ANY_DTYPE = enum.auto()  # it is given bfloat16 as it is. The others work on float32, and are rounded once
    APART = enum.auto()  # it runs between regions, since it must look at data or is not pure


@dataclass(frozen=True)
class OnnxOperator:
    function: Callable[..., Any]
    traits: Trait
    since: int

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def forms(self, count: int) -> list[Form]:
        """Those of so many inputs."""
        inputs = [each for each in self.parameters if each.kind is not each.KEYWORD_ONLY]
        forms = [getattr(each.annotation, "__metadata__", [Form.TENSOR])[0] for each in inputs]
        return (forms + forms[-1:] * count)[:count]

    def named(self, name: str) -> inspect.Parameter | None:
        return next((each for each in self.parameters if each.name == name), None)

    def refusal(self, name: str, value: Any) -> str | None:
        """What is not supported about an attribute."""
        if (parameter := self.named(name)) is None:
            return f"the attribute {name}"
        is_choice = typing.get_origin(parameter.annotation) is Literal
        return f"{name}={value!r}" if is_choice and value not in typing.get_args(parameter.annotation) else None

    def lacks(self, inputs: list[str], attributes: dict[str, Any]) -> str | None:
        """What is wrong with the number of a node's inputs, or with those that it leaves out."""
        places = [each for each in self.parameters if each.kind is not each.KEYWORD_ONLY]
        if len(inputs) > len(places) and not any(each.kind is each.VAR_POSITIONAL for each in places):
            return f"has {len(inputs)} inputs, but takes {len(places)}"
        given = {each.name for each, name in zip(places, inputs, strict=False) if name} | {*attributes, "outputs"}
        missing = [each.name for each in self.parameters if each.default is each.empty and each.name not in given]
        return f"has no {missing[0]}" if missing else None


# For each domain and name, the latest version first.
OPERATORS: dict[tuple[str, str], list[OnnxOperator]] = {}


def operator(
    traits: Trait = Trait.NONE, name: str = "", *, since: int = 1, domain: str = ""
) -> Callable[[Function], Function]:
    """Register a function as the operator of its name, from this opset on."""

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, name or function.__name__), [])
        versions.append(OnnxOperator(function, traits, since))
        versions.sort(key=lambda each: -each.since)
        return function

    return register


def operator_for(domain: str, name: str, opset: int) -> OnnxOperator | None:
    return next((each for each in OPERATORS.get((domain, name), ()) if each.since <= opset), None)
