"""A file has one name in a container or on a Ray node, and another for the hub."""

from __future__ import annotations

import re
from typing import Any, Callable, TypeVar, cast

T = TypeVar("T")

_IN_A_FAULT = re.compile(r'(?<=File ")(.+)(?=", line \d+ in )')  # faulthandler's output


def renamed(message: T, rename: Callable[[str], str]) -> T:
    """A copy of a message, with each file's path passed through `rename`."""

    def value_of(key: str, value: Any) -> Any:
        if key in ("file", "namesake") and isinstance(value, str):
            return rename(value) if value.startswith("/") else value
        if key == "fault" and isinstance(value, str):
            return _IN_A_FAULT.sub(lambda match: rename(match[0]), value)
        if key == "files" and isinstance(value, dict):
            return {rename(file): value_of("", state) for file, state in value.items()}
        if isinstance(value, dict):
            return {name: value_of(name, each) for name, each in value.items()}
        return [value_of("", each) for each in value] if isinstance(value, (list, tuple)) else value

    return cast(T, value_of("", message))
