"""This process's place in the job: its rank, the hub's settings, and the way to reach the hub."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Callable

from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.messages import BreakpointSpec, Settings
from rankdbg.job.agent.channel import Channel
from rankdbg.job.collectives.activity import Activity
from rankdbg.job.runtime.modules import reloaded_at, saved_at, users_files

if TYPE_CHECKING:
    from rankdbg.common.protocol.agent import AgentToHub

_RANKS_THAT_TELL = 16


class AgentState:
    def __init__(self) -> None:
        self.started_at = time.time()
        self.flush_log_points: Callable[[], None] = lambda: None  # no stop or exit may overtake them
        self.step: int | None = None  # None if no framework counts them
        self.findings_names: dict[str, object] = {}  # what a check offers while it holds the job
        self.may_plant = True
        self.is_late = False  # the process has run without an agent, so its past is unknown
        self.predates_the_hub = False  # so its files may have been edited before the hub could read them
        self.reset()

    def reset(self) -> None:
        self.channel = Channel()
        self.activity = Activity()
        self.settings: Settings | None = None
        self.rank: int | None = None  # for a worker, its owner's
        self.is_worker = False
        self.is_helper = False
        self._modules_told = 0
        self._files_told: set[str] = set()
        # The functions that the parent was in when it started us, as (file, first line).
        self.parents_functions: set[tuple[str, int]] = set()

    def send(self, message: AgentToHub) -> None:
        self.flush_log_points()
        self.channel.send(message)

    def tell_of_new_files(self) -> None:
        """The hub keeps the text of the user's files as they were loaded, for `list` and `reload`."""
        is_wanted = self.settings is not None and self.rank is not None and self.rank < _RANKS_THAT_TELL
        if is_wanted and not self.is_worker and self._modules_told != len(sys.modules):
            self._modules_told = len(sys.modules)
            if files := sorted(users_files() - self._files_told):
                are_old = self.predates_the_hub and not self._files_told
                edited = [each for each in files if are_old and self._may_be_edited(each)]
                self._files_told.update(files)
                self.send({"type": "loaded", "files": files, "edited": edited})

    def _may_be_edited(self, file: str) -> bool:
        return saved_at(file) > reloaded_at.get(file, self.started_at)

    @property
    def is_a_rank(self) -> bool:
        return self.rank is not None and not (self.is_worker or self.is_helper)

    @property
    def has_client(self) -> bool:
        """Whether a stop here would be seen."""
        settings = self.settings
        return (
            settings is not None and settings["has_client"] and self.rank is not None and not self.is_pycharms
        )

    @property
    def is_pycharms(self) -> bool:
        settings = self.settings
        if settings is None or not settings["pycharm"] or self.is_worker:
            return False
        return self.rank in ranksets.parse(settings["ranks"])

    @property
    def is_chosen(self) -> bool:
        """Whether `--ranks` lets this process stop at breakpoints."""
        settings = self.settings
        if settings is None or not self.has_client:
            return False
        chosen = ranksets.parse_or_all(settings["ranks"])
        return chosen is None or self.rank in chosen

    @property
    def just_my_code(self) -> bool:
        settings = self.settings
        return settings is None or settings["just_my_code"]

    def stops_on(self, exception_filter: str) -> bool:
        settings = self.settings
        if settings is None or exception_filter not in settings["exceptions"]:
            return False
        # An uncaught exception on any rank ends the job, so --ranks does not narrow that one.
        return self.has_client if exception_filter == "uncaught" else self.is_chosen

    def breakpoints(self) -> list[BreakpointSpec]:
        settings = self.settings
        if settings is None or not self.is_chosen:
            return []
        return [spec for spec in self.in_force(settings["breakpoints"]) if self._could_reach(spec)]

    def in_force(self, specs: list[BreakpointSpec]) -> list[BreakpointSpec]:
        """One for a training step costs nothing before that step, or after it."""
        return [
            each for each in specs if not each.get("disabled") and each.get("step", self.step) == self.step
        ]

    def caught(self) -> list[str] | None:
        """The classes of exception to stop at as they are raised. None for all."""
        if self.stops_on("raised"):
            return None
        return self.settings["catch"] if self.settings is not None and self.is_chosen else []

    @property
    def names(self) -> dict[str, object]:
        """What expressions can use beside the job's own."""
        step = {} if self.step is None else {"STEP": self.step}
        return {"RANK": self.rank, **step, **self.findings_names}

    def _could_reach(self, spec: BreakpointSpec) -> bool:
        """A worker never runs the training loop that started it, so a breakpoint there costs it nothing."""
        if self.is_worker and ("step" in spec or "module" in spec):
            return False
        if not (self.is_worker and self.parents_functions and "file" in spec):
            return True
        return (spec["file"], spec.get("scope", -1)) not in self.parents_functions
