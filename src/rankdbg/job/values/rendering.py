"""Turns a value into text of bounded length, in bounded time."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from enum import Enum
from typing import Any, Iterable, Iterator

from rankdbg.common.system import signal_errors
from rankdbg.job.values import inspection, slow_reprs, viewers

SHORT = 240  # for a row in the Variables pane
LONG = 20_000  # for what the user asked to see
_MAX_DEPTH = 12
_PRETTY_WIDTH = 88
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    dict: ("{", "}"),
    frozenset: ("frozenset({", "})"),
    OrderedDict: ("OrderedDict({", "})"),
    defaultdict: ("defaultdict({", "})"),
    deque: ("deque([", "])"),
}
_TEXTS = (str, bytes, bytearray)
_ATOMS = (int, float, complex, bool, range, type(None), *_TEXTS)
_MODULES_OF_VALUES = {
    "datetime",
    "fractions",
    "ipaddress",
    "numpy.dtypes",
    "pathlib",
    "pathlib._local",
    "uuid",
}
_TYPES_OF_VALUES = {
    *("builtins.ellipsis", "decimal.Decimal"),
    *("torch.Size", "torch.device", "torch.dtype", "torch.layout", "torch.memory_format"),
}


def render(value: object, limit: int = SHORT, *, pretty: bool = False) -> str:
    """Like `repr`, but it stops reading a container once `limit` characters are used up."""
    return _Renderer(limit, pretty).render(value, ())


def is_complete(value: Any, text: str) -> bool:
    """Whether `render` has given all of the content."""
    if "..." in text:
        return False
    if type(value) in _BRACKETS:
        try:
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
        except RuntimeError as error:  # a running thread changed it
            signal_errors.pass_on(error)
            return False
        return all(is_complete(each, "") for each in items)
    return type(value) in _ATOMS or issubclass(type(value), (type, Enum)) or is_spelled_out(type(value))


def reads_in_part(kind: type) -> bool:
    """Whether `render` reads only the start of a large one."""
    return kind in _BRACKETS or kind in _TEXTS


def is_spelled_out(kind: type) -> bool:
    """Whether it is known that this type's repr leaves nothing out."""
    module = str(kind.__module__)
    return module in _MODULES_OF_VALUES or f"{module}.{kind.__name__}" in _TYPES_OF_VALUES


class _Renderer:
    def __init__(self, limit: int, pretty: bool) -> None:
        self._left = limit
        self._is_a_row = limit <= SHORT
        self._pretty = pretty

    def render(self, value: Any, outer: tuple[int, ...]) -> str:
        if type(value) not in _BRACKETS or not value:
            return self._leaf(value)
        opening, closing = _BRACKETS[type(value)]
        if id(value) in outer or len(outer) > _MAX_DEPTH:
            return f"{opening}...{closing}"
        try:
            parts = list(self._parts(value, (*outer, id(value))))
        except RuntimeError as error:  # a running thread changed it
            signal_errors.pass_on(error)
            parts = ["..."]
        if type(value) is tuple and len(value) == 1:
            closing = ",)"
        flat = f"{opening}{', '.join(parts)}{closing}"
        if not self._pretty or (len(flat) + 2 * len(outer) <= _PRETTY_WIDTH and "\n" not in flat):
            return flat
        body = "".join(f"\n{part}," for part in parts).replace("\n", "\n  ")
        return f"{opening}{body}\n{closing.lstrip(',')}"

    def _parts(self, container: Any, outer: tuple[int, ...]) -> Iterator[str]:
        is_dict = isinstance(container, dict)
        items: Iterable[Any] = container.items() if is_dict else container
        for index, item in enumerate(items):
            if self._left <= 0:
                yield f"... {len(container) - index} more"
                return
            self._left -= 2
            if is_dict:
                yield f"{self.render(item[0], outer)}: {self.render(item[1], outer)}"
            else:
                yield self.render(item, outer)

    def _leaf(self, value: Any) -> str:
        room = max(self._left, SHORT if viewers.is_array(value) else 60)
        try:
            text = inspection.summarize(value) or self._repr(value, room)
        except Exception as error:
            signal_errors.pass_on(error)
            text = f"<{type(value).__name__}: its repr raised {type(error).__name__}>"
        self._left -= len(text)
        return text if len(text) <= room else text[:room] + "..."

    def _repr(self, value: Any, room: int) -> str:
        if room <= SHORT and (brief := viewers.brief(value)):
            return brief
        if type(value) in _TEXTS:
            return repr(value[: room + 1])
        # What the user has asked for by name may take its time, and can be interrupted.
        return slow_reprs.timely_repr(value) if self._is_a_row else repr(value)
