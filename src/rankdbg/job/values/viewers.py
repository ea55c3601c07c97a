"""How a framework's objects are read. Each integration adds a viewer for its own."""

from __future__ import annotations

import contextlib
import sys
from types import FrameType
from typing import Any, ContextManager, Iterable, Iterator, NamedTuple, TypeVar

from rankdbg.job.values.array import Array

T = TypeVar("T")


class TensorPart(NamedTuple):
    """One of the parts that a tensor is split into, among the ranks."""

    tensor: object
    place: int = 0
    places: int = 1


class Parameter(NamedTuple):
    name: str
    whole: object  # which gives the shape and the dtype
    is_trainable: bool
    value: TensorPart | str  # or why it cannot be read
    gradient: TensorPart | str | None


class Unread:
    """In a `state`, stands for a value of which only this text is known."""

    def __init__(self, text: str, why: str) -> None:
        self.text, self.why = text, why

    def __repr__(self) -> str:
        return self.text


class Viewer:
    """Each question is asked of every value, and None means that it is not this framework's."""

    def is_array(self, value: object) -> bool:
        return False

    def view(self, value: object) -> Array:
        """Asked only of what `is_array` accepts."""
        raise NotImplementedError

    def content(self, value: object) -> Array | None:
        """What `compare` reads as an array. Unlike `view`, it may call the value's own methods."""
        return self.view(value) if self.is_array(value) else None

    def brief(self, value: object) -> str | None:
        """One line, for a container whose repr is long."""
        return None

    def members(self, value: object) -> dict[str, Any] | None:
        """What a container unfolds into."""
        return None

    def state(self, value: object) -> dict[str, Any] | None:
        """What `compare` looks at in a container, by dotted name."""
        return None

    def paths_in(self, model: object) -> dict[int, str | None] | None:
        """The path of each part of a model, by its id. A wrapper, such as DDP's, has None."""
        return None

    def parameters(self, model: object) -> list[Parameter] | None:
        return None

    def is_training(self) -> bool:
        """False while this thread only evaluates a model."""
        return True

    def remark_at_a_stop(self, frame: FrameType) -> str | None:
        """What the user must know about the values in this frame."""
        return None

    def slow_reprs(self) -> list[type]:
        """Array classes whose repr may wait, or take seconds."""
        return []

    def evaluating(self, source: str, is_jobs_thread: bool) -> ContextManager[bool]:
        """Around what the user types. Gives whether the framework's own reprs would block now."""
        return contextlib.nullcontext(False)

    def untouched(self) -> ContextManager[None]:
        """Inside, the framework does not notice this thread's reads."""
        return contextlib.nullcontext()


viewers: list[Viewer] = []


def is_a(value: object, module: str, name: str) -> bool:
    """It imports nothing. Not `isinstance`, which reads `__class__`, and so makes a lazy proxy load."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return any(each.is_array(value) for each in viewers)


def array_view(value: object) -> Array | None:
    return next((each.view(value) for each in viewers if each.is_array(value)), None)


def content(value: object) -> Array | None:
    """Its own framework's viewer comes first, since another may convert any array."""
    asked = [each for each in viewers if each.is_array(value)] or viewers
    return _first(each.content(value) for each in asked)


def brief(value: object) -> str | None:
    return _first(each.brief(value) for each in viewers)


def members(value: object) -> dict[str, Any] | None:
    return _first(each.members(value) for each in viewers)


def state(value: object) -> dict[str, Any] | None:
    return _first(each.state(value) for each in viewers)


def parameters(model: object) -> list[Parameter] | None:
    return _first(each.parameters(model) for each in viewers)


def paths_in(model: object) -> dict[int, str | None] | None:
    return _first(each.paths_in(model) for each in viewers)


def _first(answers: Iterable[T | None]) -> T | None:
    for each in answers:
        if each is not None:
            return each
    return None


@contextlib.contextmanager
def untouched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in viewers:
            stack.enter_context(each.untouched())
        yield
