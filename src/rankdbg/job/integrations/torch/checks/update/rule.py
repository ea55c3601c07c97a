"""What the rules share. They know a tensor by its id: a reference would keep it alive, and even a weak one
makes `swap_tensors` fail."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Iterable
from weakref import WeakValueDictionary

from rankdbg.common.protocol.messages import Place
from rankdbg.job.integrations.torch import module_paths
from rankdbg.job.integrations.torch.checks.reporting import Reporter
from rankdbg.job.integrations.torch.training import Listener, Training, parameters_of

if TYPE_CHECKING:
    from rankdbg.common.formats.snapshots import Cause

FEATURE = "Checking the updates"
# Once or twice may be a warm-up, a bad batch or the end of an epoch.
STEPS_IN_A_ROW = 3
_MAX_NAMES = 4


class Scene:
    """The job's optimizers and models."""

    def __init__(self, training: Training, reporter: Reporter) -> None:
        self.training = training
        self.reporter = reporter
        self.round = 0
        # Each by the optimizer's id.
        self.optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.built_at: dict[int, Place | None] = {}
        self.scheduled_at: dict[int, Place | None] = {}
        self.claimed: set[Cause] = set()

    def add(self, optimizer: Any, built_at: Place | None) -> None:
        self.optimizers[id(optimizer)], self.built_at[id(optimizer)] = optimizer, built_at
        self.scheduled_at.pop(id(optimizer), None)

    def optimized(self) -> list[Any]:
        return [each for optimizer in self.optimizers.values() for each in parameters_of(optimizer)]

    def models(self) -> list[Any]:
        return [*self.training.models, *self.training.ddps]

    def names(self) -> dict[int, str]:
        """As the user wrote them. If there are several models, each name begins with its model's class."""
        listings = [(_class_of(model), _names_in(model)) for model in self.models()]
        kept: list[tuple[str, dict[int, str]]] = []
        for kind, listing in sorted(listings, key=lambda each: (-len(each[1]), each[0])):
            if listing and not any(listing.keys() <= larger.keys() for _, larger in kept):
                kept.append((kind, listing))
        return {
            key: f"{kind}.{name}" if len(kept) > 1 else name
            for kind, listing in kept
            for key, name in listing.items()
        }

    def describe(self, parameters: Collection[int]) -> str:
        names = [name for key, name in self.names().items() if key in parameters][:_MAX_NAMES]
        more = len(parameters) - len(names)
        if not names:
            return "the optimizer's parameters"  # copies, or outside any module
        return ", ".join(names) + f" and {more} more" * (more > 0)

    def claim(self, cause: Cause, story: str, step: int, places: Iterable[Place | None]) -> None:
        if cause not in self.claimed:
            self.claimed.add(cause)
            self.reporter.claim("update", story, step, list(places), cause=cause, has_spread=True)


class Rule(Listener):
    """It may begin to listen at any moment of a step."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.rest()

    @property
    def is_suspicious(self) -> bool:
        return False

    def rest(self) -> None:
        """It will miss some steps now, so it forgets what it was following."""

    @property
    def _step(self) -> int:
        return self._scene.training.step


def _names_in(model: Any) -> dict[int, str]:
    return {id(each): name for name, each in module_paths.parameters_in(model)}


def _class_of(model: Any) -> str:
    """Inside its wrappers."""
    inner = [module for module, path in module_paths.modules_in(model) if not path]
    return type(inner[-1]).__name__
