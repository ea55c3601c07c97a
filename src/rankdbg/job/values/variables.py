"""The tree of variables that an editor unfolds."""

from __future__ import annotations

from functools import partial
from itertools import count, islice
from operator import setitem
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from rankdbg.common.protocol.messages import Value
from rankdbg.job.engine import frame_locals
from rankdbg.job.values import array_children, evaluation, inspection, rendering, slow_reprs, viewers
from rankdbg.job.values.array import Array
from rankdbg.job.values.exact import CODE, SETS
from rankdbg.job.values.parts import CONTAINERS, MAPPINGS, SEQUENCES

MAX_CHILDREN = 1000  # in one answer, for editors that do not page
_ATOMS = (int, float, complex, bool, str, bytes, type(None), range, array_children.Text)
_LITERAL_KEYS = (str, int, float, bool, type(None))


class Child(NamedTuple):
    name: str
    value: Any
    expression: str = ""  # how to reach it from the frame
    assign: Callable[[Any], None] | None = None


class Scope(NamedTuple):
    frame: FrameType
    is_global: bool
    may_assign: bool
    returned: Sequence[object] = ()


class StaleHandleError(Exception):
    def __init__(self) -> None:
        super().__init__("the job has run since this value was read")


class Variables:
    """Hands out numbers for values, which hold until the job runs again."""

    def __init__(self) -> None:
        self._nodes: dict[int, Child] = {}
        self._handles = count(1)

    def forget(self) -> None:
        self._nodes.clear()
        slow_reprs.forget()

    def handle_for(self, node: Child) -> int:
        handle = next(self._handles)
        self._nodes[handle] = node
        return handle

    def describe(self, node: Child, limit: int = rendering.SHORT, *, pretty: bool = False) -> Value:
        value = node.value
        described: Value = {
            "name": node.name,
            "text": rendering.render(value, limit, pretty=pretty),
            "type": type(value).__name__,
            "expression": node.expression,
        }
        if not rendering.is_complete(value, described["text"]):
            described["is_summary"] = True
        if _has_children(value):
            described["handle"] = self.handle_for(node)
            if (length := _indexed_length(value)) > 100:
                described["indexed"] = length
        return described

    def children(self, handle: int, only: str | None, start: int, limit: int) -> list[Value]:
        """`only` is DAP's filter: `named`, `indexed` or None."""
        node = self._node(handle)
        found = [] if only == "indexed" else list(_named(node))
        more = 0
        if only != "named":
            usual = array_children.ROWS_IN_ONE_ANSWER if viewers.is_array(node.value) else MAX_CHILDREN
            stop = start + min(limit or usual, MAX_CHILDREN)
            found += _indexed(node, start, stop)
            more = 0 if limit else _indexed_length(node.value) - stop
        values = [self.describe(child) for child in found]
        if more > 0:
            values.append({"name": "...", "text": f"{more} more"})
        return values

    def assign(self, handle: int, name: str, value: object) -> Value:
        node = self._node(handle)
        start = int(name) if name.isdecimal() and _is_a(node.value, SEQUENCES) else 0
        for child in (*_named(node), *_indexed(node, start, start + MAX_CHILDREN)):
            if child.name == name and child.assign is not None:
                child.assign(value)
                return self.describe(child._replace(value=value))
        raise TypeError(f"{name} cannot be assigned to")

    def _node(self, handle: int) -> Child:
        if handle not in self._nodes:
            raise StaleHandleError
        return self._nodes[handle]


def _is_a(value: object, kinds: Any) -> bool:
    # Not isinstance: that reads `__class__`, which makes lazy modules and proxies load.
    return issubclass(type(value), kinds)


def _has_children(value: object) -> bool:
    if type(value) in _ATOMS:
        return False
    return viewers.is_array(value) or _indexed_length(value) > 0 or bool(inspection.attributes(value))


def _indexed_length(value: Any) -> int:
    if (array := viewers.array_view(value)) is not None:
        return array_children.length(array)
    return len(value) if _is_a(value, CONTAINERS) and type(value) is not Scope else 0


def _indexed(node: Child, start: int, stop: int) -> Iterator[Child]:
    value = node.value
    if not _indexed_length(value):
        return
    if (array := viewers.array_view(value)) is not None:
        yield from _rows(node, array, start, stop)
        return
    is_mapping = _is_a(value, MAPPINGS)
    can_set = hasattr(type(value), "__setitem__")
    for key, item in list(islice(value.items() if is_mapping else enumerate(value), start, stop)):
        reachable = node.expression and type(key) in _LITERAL_KEYS and not _is_a(value, SETS)
        yield Child(
            rendering.render(key, 80),
            item,
            f"{node.expression}[{key!r}]" if reachable else "",
            partial(setitem, value, key) if can_set else None,
        )


def _rows(node: Child, array: Array, start: int, stop: int) -> Iterator[Child]:
    for index, row in array_children.rows(array, start, stop):
        reachable = node.expression and array.can_be_indexed
        yield Child(str(index), row, f"{node.expression}[{index}]" if reachable else "")


def _named(node: Child) -> Iterator[Child]:
    value = node.value

    def reached(name: str) -> str:
        return f"{node.expression}.{name}" if node.expression and name.isidentifier() else ""

    if type(value) is Scope:
        yield from _in_scope(value)
    elif type(value) is array_children.Statistics:
        yield from (Child(name, number) for name, number in value.items().items())
    elif (array := viewers.array_view(value)) is not None:
        for name, fact, is_attribute in array_children.named(array):
            yield Child(name, fact, reached(name) if is_attribute else "")
    else:
        for name, member in islice(inspection.attributes(value).items(), MAX_CHILDREN):
            yield Child(name, member, reached(name), partial(setattr, value, name))


def _in_scope(scope: Scope) -> Iterator[Child]:
    frame = scope.frame

    def assign(name: str, new: object) -> None:
        if scope.is_global:
            frame.f_globals[name] = new
        else:
            evaluation.assign(frame, name, new, may_assign=scope.may_assign)

    for value in scope.returned:
        yield Child("(returned)", value)
    is_module = scope.is_global or frame_locals.is_module(frame)
    items = list((frame.f_globals if scope.is_global else frame_locals.read(frame)).items())
    if is_module:
        items.sort(key=lambda item: _is_a(item[1], CODE))  # data first, imports and functions after
    for name, value in items:
        if inspection.is_listed(name):
            yield Child(name, value, name, partial(assign, name))
