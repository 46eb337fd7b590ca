"""Lets a higher layer give a class the methods that need that layer.

The class declares them under `TYPE_CHECKING`, for editors. They are written in a subclass, so that a type checker holds
them to the declarations.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

# The declaration of a method that takes anything.
METHOD = cast(Callable[..., Any], None)


def extends(subclass: type) -> None:
    """A class decorator: the methods and properties go to the base class."""
    (base,) = subclass.__bases__
    for name, member in vars(subclass).items():
        if isinstance(member, FunctionType):
            member.__qualname__ = f"{base.__name__}.{name}"
        if isinstance(member, FunctionType | property | staticmethod):
            setattr(base, name, member)
