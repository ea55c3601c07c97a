"""Names frames in the model's terms, and finds the module that one runs in."""

from __future__ import annotations

import dis
from types import FrameType
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple
from weakref import WeakValueDictionary

from rankdbg.common.protocol.messages import Frame
from rankdbg.job.engine import frame_locals
from rankdbg.job.runtime.frames import HAS_ARGS, HAS_KWARGS, is_hidden, is_plumbing, walk
from rankdbg.job.runtime.stacks import Entry
from rankdbg.job.values import inspection, viewers

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import FrameFacts


class _Method(NamedTuple):
    owner: object  # `self`, or None in a plain function
    path: str | None  # the owner's in its model. The model's own is empty


def describe(entries: list[Entry], shown: list[Entry]) -> list[Frame]:
    """All of `entries`. Those among them that are `shown` by default get the levels from 0."""
    levels = {id(entry.frame): level for level, entry in enumerate(shown)}
    methods = list(_methods(entry.frame for entry in reversed(entries)))[::-1]
    frames = []
    for index, (entry, (owner, path)) in enumerate(zip(entries, methods)):
        frame, code = entry.describe(), entry.frame.f_code
        name = code.co_name if owner is None else f"{type(owner).__name__}.{code.co_name}"
        frame["name"] = f"{path} ({name})" if path and not is_plumbing(code) else name
        frame["level"] = levels.get(id(entry.frame), index - len(entries))
        if is_plumbing(code):
            frame["role"] = "plumbing"
        elif path is not None and frame["library"]:
            frame["role"] = "model"
        frames.append(frame)
    return frames


def facts_of(frame: FrameType) -> FrameFacts:
    code, own = frame.f_code, frame_locals.read(frame)
    starred = bool(code.co_flags & HAS_ARGS) + bool(code.co_flags & HAS_KWARGS)
    last = max(line or 0 for _, line in dis.findlinestarts(code))
    return {
        "arguments": list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]),
        "locals": list(filter(inspection.is_listed, own)),
        "globals": list(filter(str.isidentifier, list(frame.f_globals))),
        "lines": [code.co_firstlineno, last],
    }


def module_entered(frame: FrameType) -> str | None:
    """The path of the module whose call begins here. None also in `super().forward()`."""
    frames = [each for each in walk(frame) if not is_hidden(each.f_code.co_filename)]
    frames = [each for each in reversed(frames) if not is_plumbing(each.f_code)]
    if not frames or frames[-1] is not frame:
        return None
    *outer, (owner, path) = _methods(frames)
    is_a_super_call = outer and outer[-1].owner is owner and frames[-2].f_code.co_name == frame.f_code.co_name
    return None if is_a_super_call else path


class ModuleFinder:
    """For `break module NAME`. A module that has been called something else once is not looked at again."""

    def __init__(self, name: str) -> None:
        self._ending = f".{name}"
        self._matches: WeakValueDictionary[int, object] = WeakValueDictionary()
        self._others: WeakValueDictionary[int, object] = WeakValueDictionary()

    def is_entered(self, frame: FrameType) -> bool:
        owner = _owner_of(frame)
        path = None if owner is None or id(owner) in self._others else module_entered(frame)
        if path is None:
            return False
        # In a recomputation, the path lacks its beginning.
        if f".{path}".endswith(self._ending):
            self._matches[id(owner)] = owner
        elif path and id(owner) not in self._matches and not self._ending.endswith(f".{path}"):
            self._others[id(owner)] = owner
        return id(owner) in self._matches


def _owner_of(frame: FrameType) -> object:
    code = frame.f_code
    first = code.co_varnames[0] if code.co_argcount else ""
    if first != "self" and code.co_name not in ("forward", "training_step"):
        return None
    owner = frame_locals.read(frame).get(first)
    if first == "self" or (hasattr(type(owner), code.co_name) and viewers.members(owner) is not None):
        return owner
    return None


def _methods(outermost_first: Iterable[FrameType]) -> Iterator[_Method]:
    paths: dict[int, str | None] = {}
    for frame in outermost_first:
        owner = _owner_of(frame)
        if owner is not None and id(owner) not in paths:
            paths = {**(viewers.paths_in(owner) or {}), **paths}
        yield _Method(owner, paths.get(id(owner)))
