"""Looking never changes or blocks the job. Everything that reads a value does so inside `read_only`."""

from __future__ import annotations

import contextlib
import time
from threading import Lock, get_ident
from types import MemberDescriptorType
from typing import Any, Callable, Iterator

from rankdbg.common.system import signal_errors
from rankdbg.job.collectives import gate
from rankdbg.job.values import summary, viewers

LOOKS_ONLY = gate.refusing(
    "this is evaluated on one rank alone. Type it at the prompt or in the debug console."
)

# After this long on one request, statistics come from small samples, so that the pane still fills.
_THOROUGH_SECONDS = 1.0
_HURRIED_ELEMENTS = 1 << 16

_lock = Lock()
_deadlines: dict[int, float] = {}
_real_reprs: dict[Any, Callable[..., str]] = {}


def is_listed(name: str) -> bool:
    """Of a frame's variable. Python's own, such as `__name__` and a comprehension's `.0`, are not."""
    return name.isidentifier() and not name.startswith("__")


def attributes(value: object) -> dict[str, Any]:
    """What an object stores. Properties are left out: they are the job's code, and may do anything."""
    if (members := viewers.members(value)) is not None:
        return members
    found: dict[Any, Any] = {}
    with signal_errors.suppress(Exception):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name in slots_of(kind):
            with signal_errors.suppress(Exception):
                found[name] = object.__getattribute__(value, name)
    if issubclass(type(value), BaseException):
        found["args"] = object.__getattribute__(value, "args")
    names = [name for name in found if isinstance(name, str) and not name.startswith("__")]
    return {name: found[name] for name in sorted(names, key=lambda name: name.startswith("_"))}


def slots_of(kind: type) -> list[str]:
    """Those that it declares itself, under the names that they are stored by."""
    members = vars(kind) if "__slots__" in vars(kind) else {}
    return [name for name, each in members.items() if type(each) is MemberDescriptorType]


def summarize(value: object) -> str | None:
    """One line for a tensor or an array. None for anything else."""
    array = viewers.array_view(value)
    if array is None:
        return None
    in_time = time.monotonic() < _deadlines.get(get_ident(), float("inf"))
    with viewers.untouched():
        return summary.summarize(array, summary.EXACT_ELEMENTS if in_time else _HURRIED_ELEMENTS)


@contextlib.contextmanager
def read_only() -> Iterator[None]:
    """Inside, this thread starts no collective, and a tensor's repr is our summary, wherever it is used."""
    with gate.guarded(LOOKS_ONLY), _summaries_for_reprs():
        yield


@contextlib.contextmanager
def evaluating(source: str, is_jobs_thread: bool) -> Iterator[None]:
    """Around what the user types."""
    with contextlib.ExitStack() as stack:
        for viewer in viewers.viewers:
            if stack.enter_context(viewer.evaluating(source, is_jobs_thread)):
                stack.enter_context(_summaries_for_reprs())
        yield


@contextlib.contextmanager
def _summaries_for_reprs() -> Iterator[None]:
    ident = get_ident()
    with _lock:
        if not _deadlines:
            _replace_reprs()
        _deadlines[ident] = time.monotonic() + _THOROUGH_SECONDS
    try:
        yield
    finally:
        with _lock:
            _deadlines.pop(ident, None)
            while _real_reprs and not _deadlines:
                kind, real = _real_reprs.popitem()
                kind.__repr__ = real


def _replace_reprs() -> None:
    def replacement(real: Callable[..., str]) -> Callable[..., str]:
        def summary_repr(tensor: object, **options: Any) -> str:
            return (get_ident() in _deadlines and summarize(tensor)) or real(tensor, **options)

        return summary_repr

    for kind in (kind for viewer in viewers.viewers for kind in viewer.slow_reprs()):
        _real_reprs[kind] = real = vars(kind)["__repr__"]
        kind.__repr__ = replacement(real)  # type: ignore[method-assign]
