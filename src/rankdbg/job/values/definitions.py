"""Where things are written, for `source` and `break NAME`."""

from __future__ import annotations

import difflib
import inspect
import sys
from typing import TYPE_CHECKING, Any

from rankdbg.job.engine import functions
from rankdbg.job.runtime.frames import is_user, place_in, real_path

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import Bindings, Definition

_MAX_PLACES = 20


def definition_of(thing: Any) -> Definition:
    """Of an instance, its class's. Not through `inspect.getsource`, whose calls the job may have mocked."""
    if inspect.isroutine(thing) and (code := getattr(inspect.unwrap(thing), "__code__", None)):
        return {"file": real_path(code.co_filename), "name": code.co_name, "line": code.co_firstlineno}
    kind = thing if inspect.isclass(thing) else type(thing)
    module = thing if inspect.ismodule(thing) else sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py"):
        raise TypeError("that is not written in Python")
    return {"file": real_path(file), "name": "" if module is thing else kind.__name__, "line": 0}


def bindings_of(dotted: str) -> Bindings:
    codes = functions.find(dotted)
    codes = [each for each in codes if is_user(each.co_filename)] or codes
    *qualifiers, name = dotted.split(".")
    members = None if codes or not qualifiers else functions.members_of(qualifiers[-1])
    return {
        "places": [place_in(each) for each in codes[:_MAX_PLACES]],
        "similar": difflib.get_close_matches(name, members or []),
        "has_owner": members is not None,
    }
