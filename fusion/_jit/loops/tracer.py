"""Decides what each call means in a nest: machine code, a helper to look into, or work for the replay."""

import operator
import types
from typing import Any

import numpy as np

from fusion._jit import objects, purity
from fusion._jit.loops import masks, meanings, spelled, thresholds
from fusion._jit.loops.carriers import Maybe, is_sequence
from fusion._jit.loops.flow import Flow
from fusion._jit.loops.functions import ARRAYS
from fusion._jit.loops.logs import Logs
from fusion._jit.loops.recorder import LoopFrame, LoopRecorder, holds, is_dynamic, parts_in
from fusion._jit.loops.scalars import Scalar
from fusion._jit.loops.spelled_draws import DRAWS, method_of
from fusion._jit.loops.streams import Stream
from fusion._jit.loops.views import Masked
from fusion._jit.namespaces import Surroundings
from fusion._jit.reader import MAPPINGS
from fusion._jit.source import definition_of
from fusion._jit.splitting import is_reflective, split_of
from fusion._jit.statements import bind
from fusion._jit.tracer import SYNTAX
from fusion._jit.values import Method, Ref, Sort, is_ref
from fusion.core.trees import is_named_tuple

_TAKE_NONE = (operator.is_, operator.is_not, operator.not_, bool, setattr)
_CHANGING = (next, iter, operator.delitem, object.__setattr__)
_MOST_DEPTH = 16


def _draws(method: Ref, owner: Ref) -> bool:
    return any(method_of(owner.target_, name.partition(".")[2]) is method.target_ for name in DRAWS)


def _is_last(items: Any, index: Any) -> bool:
    return is_ref(items, Sort.OBJECT) and type(items.target_) is list and type(index) is int and index == -1


class LoopTracer(LoopRecorder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.logs = Logs(self)
        self.streams: dict[int, Stream] = {}  # by the id of each generator's stand-in
        self.seen: set[int] = set()  # the ids of the caller's lists that the replay reads before the loop

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.sweeps.operations += 1
        target = purity.meant(function.target_ if is_ref(function, Sort.FIXED) else function, args, kwargs)
        if holds((function, args, kwargs), Masked):
            function, *operands = (
                self.bound("it", each) if type(each) is Masked else each for each in (function, *args)
            )
            is_open = Masked in map(type, operands) or (type(function) is Method and holds(function, Masked))
            is_open &= not kwargs and not any(x.done for x in parts_in(function) if type(x) is Masked)
            if is_open and (outcome := masks.call(self, target, operands)) is not NotImplemented:
                return self.plain(outcome)
            parts: list[Any] = [self.settled(x) if holds(x, Masked) else x for x in (function, args, kwargs)]
            function, args, kwargs = parts
            target = function if type(function) is Method else target
        if is_ref(function, Sort.OBJECT) and args and is_ref(args[0], Sort.OBJECT) and _draws(function, args[0]):
            return self._draw(function, *args, **kwargs)
        if type(function) is types.MethodType or is_ref(function, Sort.OBJECT):
            return super().call(function, *args, **kwargs)
        if (
            type(target) is types.FunctionType
            and target.__module__ in spelled.MODULES
            and id(target) not in meanings.MEANINGS
        ):
            return self.spell(target, *args, **kwargs)
        if type(target) is types.BuiltinMethodType and type(target.__self__) is np.ufunc and is_dynamic(args):
            return meanings.method_of_ufunc(self, target, *map(self.there, args), **kwargs)
        if target is operator.getitem and _is_last(*args) and (last := self.logs.last(args[0])) is not NotImplemented:
            return self.plain(last)
        if Maybe in map(type, args) and not any(target is each for each in _TAKE_NONE):
            args = tuple(map(self.there, args))
        meaning = meanings.numpy_function if type(target) is np.ufunc else meanings.MEANINGS.get(id(target))
        is_users = any(map(objects.is_instance_of_user, args[:2])) and target not in (getattr, setattr)
        outcome = NotImplemented if meaning is None or is_users else meaning(self, target, *args, **kwargs)
        return self._static(function, target, args, kwargs) if outcome is NotImplemented else self.plain(outcome)

    def _draw(self, method: Ref, generator: Ref, /, *args: Any, **kwargs: Any) -> Any:
        self.require(f"{method.label_} is {self.script.name(method.target_)}")
        if id(generator) not in self.streams:
            self.streams[id(generator)] = Stream(self, generator)
        self.sweeps.operations += thresholds.OPERATIONS_PER_DRAW
        return self.spell(DRAWS[method.target_.__qualname__], self.streams[id(generator)], *args, **kwargs)

    def _static(self, function: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that at most hands on the values of the nest."""
        owner = args[0] if args else None
        is_container = is_sequence(owner) or type(owner) is dict
        hands_on = type(target) is Method or (isinstance(target, type) and is_named_tuple(target))
        hands_on |= objects.is_instance_of_user(owner) and (target is getattr or id(target) in SYNTAX)
        hands_on |= is_container and target in (getattr, operator.getitem) and not is_dynamic(args[1:])
        if (not hands_on and is_dynamic((args, kwargs))) or any(target is each for each in _CHANGING):
            self.lacks(target)
        if target is not getattr and not (target is len and id(getattr(owner, "target_", 0)) in self.lessons.changed):
            self._note_read(args)
        outcome = super().call(function, *args, **kwargs)
        if is_ref(outcome, Sort.MADE) or type(outcome) in (set, *MAPPINGS[1:]):
            self.give_up("an object is made in a loop")
        return outcome

    def _note_read(self, value: Any) -> None:
        self.seen.update(id(each.target_) for each in parts_in(value) if is_ref(each, Sort.OBJECT))

    def opened(self, value: Any) -> Any:
        self._note_read(value if type(value) is Ref else None)
        return super().opened(value)

    def _method(self, owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(owner) in ARRAYS:
            return meanings.numpy_function(self, name, owner, *args, **kwargs)
        if type(owner) is Scalar:
            return meanings.method_of_number(self, owner, name, *args, **kwargs)
        if name == "append" and type(owner) is list:
            self.require_unshared(owner)
            return owner.append(*map(self.settled, args), **kwargs)
        if name == "append" and is_ref(owner, Sort.OBJECT) and type(owner.target_) is list:
            return self.logs.append(owner, *args, **kwargs)
        if is_dynamic((owner, args, kwargs)) or (
            type(owner) in objects.CONTAINERS and name not in purity.READING_METHODS
        ):
            self.give_up(f"there is no machine code for the method {name!r}")
        self._note_read((owner, args))
        return super()._method(owner, name, args, kwargs)

    def inline(self, function: Ref, args: Any, kwargs: dict[str, Any]) -> Any:
        target, label = function.target_, function.label_
        code = target.__code__
        self.require(f"{label}.__code__ is {self.script.name(code)}")
        definition = definition_of(code, target.__globals__)
        if definition is None or is_reflective(definition):
            self.give_up(f"the source of {code.co_name} cannot be read, or looks at its own variables")
        if len(self.frames) > _MOST_DEPTH or any(
            x.split.definition is definition and not x.is_ours for x in self.frames[1:]
        ):
            self.give_up(f"{code.co_name} calls itself")
        surroundings = Surroundings(self, target, None if label == self.script.name_if_kept(target) else label)
        caller, place = self.frames[-1], (self.node, self.line)
        self.settle(caller.piece.needed)
        frame = LoopFrame(self, split_of(definition), surroundings)
        frame.values = self.settled(bind(definition, surroundings.default, args, kwargs))
        with self.within(caller.piece, list(frame.values.values())), self.within(self.site()):
            self.frames.append(frame)
            try:
                return Flow(self, frame).called()
            finally:
                self.frames.pop()
                self.node, self.line = place

    def require_unchanged_apart(self) -> None:
        """What the replay has read of an object that the nest changes would be out of date."""
        lists = {id(each.target.target_): each.target for each in self.logs.of.values()}
        copied = {id(each.target_): each for each in self.inputs.lists}
        if lists.keys() & (self.seen | copied.keys()) or self.seen & self.lessons.changed & copied.keys():
            self.give_up("a list is both changed and read as a whole")
        changed = [*lists.values(), *(x for key, x in copied.items() if key in self.lessons.changed)]
        changed += [each.generator for each in self.streams.values() if each.spare is not None]
        for each in [*changed, *(owner for owner, _, _ in self.cells.values())]:
            for other, label, _ in self._admitted.values():
                if type(other) is type(each.target_) and other is not each.target_:
                    self.require(f"{label} is not {each.label_}")
