"""Finds what the job has made of a file's code."""

from __future__ import annotations

import gc
from itertools import chain, compress, repeat
from operator import is_, methodcaller
from types import FunctionType
from typing import Any, Collection, Iterator

from rankdbg.job.runtime import modules
from rankdbg.job.runtime.frames import copies_of_all_frames, real_path
from rankdbg.job.runtime.live_frames import FrameCopy, without_collecting

_DEEPEST_MEMBER = 8


def functions_in(files: Collection[str]) -> list[FunctionType]:
    """Wherever they are held. After `gc.freeze`, the older ones are found only by their modules."""
    found = _all_functions()
    if gc.get_freeze_count():
        found += (each for names in modules_of(files) for each in _members(names, names, _DEEPEST_MEMBER))
    names = {name for name in {each.__code__.co_filename for each in found} if real_path(name) in files}
    return list({id(each): each for each in found if each.__code__.co_filename in names}.values())


def frames_in(files: Collection[str]) -> list[FrameCopy]:
    return [each for each in copies_of_all_frames() if real_path(each.f_code.co_filename) in files]


def modules_of(files: Collection[str]) -> list[dict[str, Any]]:
    return [
        each
        for each in modules.namespaces()
        if type(file := each.get("__file__")) is str and real_path(file) in files
    ]


def defaults_of(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    return {
        **dict(zip(positional[::-1], (function.__defaults__ or ())[::-1])),
        **(function.__kwdefaults__ or {}),
    }


def _all_functions() -> list[FunctionType]:
    """No bytecode runs while the list of objects lives. It may hold a half-built tuple."""
    held: list[list[Any]] = []
    take: Iterator[Any] = filter(None, map(held.append, map(methodcaller("__call__"), [gc.get_objects])))
    are_functions = map(is_, map(type, chain.from_iterable(held)), repeat(FunctionType))
    drop: Iterator[Any] = filter(None, map(list.clear, held))
    return without_collecting(chain(take, compress(chain.from_iterable(held), are_functions), drop))


def _members(holder: Any, module: dict[str, Any], depth: int) -> Iterator[FunctionType]:
    for each in list(holder.values()) if depth else ():
        if type(each) is FunctionType:
            yield each
            yield from _members(vars(each), module, depth - 1)  # a decorator's `__wrapped__`
        elif type(each) in (staticmethod, classmethod, property):
            yield from _members(dict(enumerate(gc.get_referents(each))), module, depth - 1)
        elif issubclass(type(each), type) and vars(each).get("__module__") == module.get("__name__"):
            yield from _members(vars(each), module, depth - 1)
