"""What the integrations have asked the agent to call."""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING, Any, Callable, Protocol

from rankdbg.common.protocol.messages import Claim
from rankdbg.common.system.faults import guard
from rankdbg.job.runtime.patching import Function

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import WrappedModel


class ChildRule(Protocol):
    """Recognises the `multiprocessing.Process` objects that a framework starts."""

    def claim(self, process: Any) -> Claim | None:
        """The rank that it will be. Asked in the parent, from inside `start`."""

    def worker_name(self, process: Any) -> str | None: ...

    def guard_program(self, process: Any, guarded: Callable[[Function], Function]) -> bool:
        """In the child: wrap the user's function, inside the framework's own catching of errors."""


class ModelReader(Protocol):
    """Adds to a framework's errors about its replicas."""

    def names_in(self, error: BaseException, text: str) -> dict[str, str]:
        """The name of each parameter that the text gives by its index."""

    def model(self) -> WrappedModel | None: ...


class Event:
    def __init__(self) -> None:
        self.has_happened = False
        self._callbacks: list[tuple[str, Callable[[], object]]] = []

    def subscribe(self, feature: str, callback: Callable[[], object]) -> None:
        """An integration comes with its framework's import, so it is also told of what it has missed."""
        self._callbacks.append((feature, callback))
        if self.has_happened:
            with guard(feature):
                callback()

    def fire(self) -> None:
        self.has_happened = True
        for feature, callback in list(self._callbacks):
            with guard(feature):
                callback()


class Hooks:
    def __init__(self) -> None:
        self.role = Event()  # on the job's thread: the process has joined, or declared its rank
        self.settings = Event()  # the hub's settings, or this process's role, have changed
        self.launching = Event()  # the process is about to start ranks
        self.tick = Event()  # on the agent's thread, a few times a second
        self.exiting = Event()  # the program has ended, and the agent still runs
        self.reloaded = Event()  # functions have new code
        self.retries: Any = None  # under --retry. Its class is loaded only then
        self.counters: list[Callable[[], dict[str, int]]] = []  # of what `retry` cannot undo
        self.messages: dict[str, Callable[[Any], None]] = {}  # by the type of the hub's message
        self.answers: dict[str, Callable[..., object]] = {}  # by the name of the hub's request
        self.child_rules: list[ChildRule] = []
        self.model_reader: ModelReader | None = None
        # A compiler must leave alone the code of ours that the interpreter calls from inside the job's.
        self.hide_from_compiler: Callable[[list[CodeType]], None] = lambda codes: None
