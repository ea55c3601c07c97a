"""What the phases of a comparison share, and what each can come up with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankdbg.analysis.diff.grid import Errors
from rankdbg.analysis.diff.noise import Noise
from rankdbg.analysis.diff.runs import Run
from rankdbg.analysis.findings import finding
from rankdbg.analysis.wording.diff import common as words
from rankdbg.common.formats.snapshots import Cause, Finding, Line, Phase


@dataclass
class Difference:
    phase: Phase
    cause: Cause
    name: str
    ranks: set[int]  # of the second run
    what: str  # such as "the output of norm"
    sentences: list[str]
    places: Sequence[Line | None]
    is_in_doubt: bool = False  # it may be meant, so it counts only if another difference follows
    step: int = 0
    order: int = -1  # of its tensor in a forward pass

    def as_finding(self, size: int, offset: int = 0) -> Finding:
        """`offset` is the label of rank 0."""
        ranks = {rank + offset for rank in self.ranks}
        sentences = [words.verdict(self.what, self.step, ranks if size > 1 else ()), *self.sentences]
        found = finding("diff", self.cause, ranks, sentences, self.places, self.step)
        return {**found, "phase": self.phase, "name": self.name}


@dataclass
class Context:
    reference: Run
    run: Run
    is_alike: bool = False  # in layout
    noise: Noise = field(default_factory=Noise)
    step: int = 0  # of the second run
    depth: int = 0  # the outputs in a pass
    compared: set[Phase] = field(default_factory=set)
    errors: Errors = field(default_factory=lambda: defaultdict(dict))
    left_out: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))  # by reason
    lists_what_is_left_out: bool = True  # until the first difference

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.reference, self.run

    @property
    def names(self) -> tuple[str, str]:
        return self.reference.name, self.run.name

    def measure(self, phase: Phase, name: str, error: float) -> None:
        self.compared.add(phase)
        by_step = self.errors[phase, name]
        by_step[self.step] = max(error, by_step.get(self.step, 0))

    def leave_out(self, reason: str, names: Iterable[str]) -> None:
        if self.lists_what_is_left_out:
            self.left_out[reason].update(dict.fromkeys(names))
