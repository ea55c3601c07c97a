"""Finds functions by the names that users give them."""

from __future__ import annotations

import os
import sys
from types import CodeType, FunctionType
from typing import Any, Iterator

from rankdbg.job.runtime import modules
from rankdbg.job.runtime.frames import cell_paths, is_hidden, is_user, real_path

_MAX_DECORATORS = 20


def find(dotted: str, *, only_the_users: bool = False) -> list[CodeType]:
    """Among those at the top of a loaded module, and their classes' methods."""
    name = dotted.rpartition(".")[2]
    found = {
        id(code): code
        for names, members in _namespaces(only_the_users)
        if (code := _code_of(members.get(name))) is not None
        and is_named(code, names, dotted)
        and (is_user(code.co_filename) or not only_the_users)
    }
    return list(found.values())


def members_of(class_name: str) -> list[str] | None:
    """The methods of the loaded classes of this name, inherited ones too. None if there is no class."""
    kinds = [kind for names in _modules(False) for kind in _classes_in(names) if kind.__name__ == class_name]
    members = (vars(base).items() for kind in kinds for base in kind.__mro__)
    return sorted({name for each in members for name, member in each if _code_of(member)}) if kinds else None


def _modules(only_the_users: bool) -> Iterator[dict[str, Any]]:
    if cell_paths:
        yield vars(sys.modules["__main__"])  # a notebook's has no file
    for names in modules.namespaces():
        file = names.get("__file__")
        if isinstance(file, str) and not is_hidden(file) and (not only_the_users or is_user(file)):
            yield names


def _classes_in(names: dict[str, Any]) -> list[type]:
    kinds = [each for each in list(names.values()) if issubclass(type(each), type)]
    return [each for each in kinds if vars(each).get("__module__") == names.get("__name__")]


def _namespaces(only_the_users: bool) -> Iterator[tuple[dict[str, Any], Any]]:
    for names in _modules(only_the_users):
        yield names, names
        yield from ((names, vars(kind)) for kind in _classes_in(names))


def _code_of(member: Any) -> CodeType | None:
    if type(member) in (staticmethod, classmethod, property):
        member = member.fget if type(member) is property else member.__func__
    for _ in range(_MAX_DECORATORS):
        if type(member) is not FunctionType or "__wrapped__" not in vars(member):
            break
        member = vars(member)["__wrapped__"]
    return member.__code__ if type(member) is FunctionType else None


def is_named(code: CodeType, module_globals: dict[str, Any], dotted: str) -> bool:
    if code.co_name != dotted.rpartition(".")[2]:
        return False
    module = module_globals.get("__name__", "")
    if module in ("__main__", "__mp_main__"):
        stem = os.path.splitext(real_path(code.co_filename))[0]
        module = stem.replace(os.sep, ".") + ".__main__"
    qualified = getattr(code, "co_qualname", None) or _owner_name(code, module_globals) + "." + code.co_name
    return is_short_for(dotted, [*f"{module}.{qualified}".split(".")[:-1], code.co_name])


def is_short_for(dotted: str, path: list[str]) -> bool:
    """Parts may be left out, so `transformers.Trainer.train` finds `transformers.trainer.Trainer.train`."""
    *qualifiers, name = dotted.split(".")
    parts = iter(path[:-1])
    return path[-1] == name and all(each in parts for each in qualifiers)


def _owner_name(code: CodeType, module_globals: dict[str, Any]) -> str:
    """The class that defines `code`. Code objects know it only since 3.11."""
    owners = (kind for kind in _classes_in(module_globals) if _code_of(vars(kind).get(code.co_name)) is code)
    return next((kind.__name__ for kind in owners), "")
