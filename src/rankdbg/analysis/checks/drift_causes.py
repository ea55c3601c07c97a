"""Finds why replicas differ, by comparing what went into their step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rankdbg.analysis.majority import odd_ranks, sides_of
from rankdbg.analysis.wording.checks import drift as words
from rankdbg.common.formats.snapshots import Cause
from rankdbg.common.protocol.agent import DriftSample
from rankdbg.common.protocol.drift import CallKind, LastPass, ParameterLayout
from rankdbg.common.protocol.messages import Place


class Reason(NamedTuple):
    cause: Cause
    sentences: Sequence[str]
    places: Sequence[Place | None] = ()
    culprits: set[int] | None = None  # if the evidence says more than the majority does
    step: int | None = None  # in which it began, if the evidence says more than the samples do


class Difference:
    """Among the ranks of one set of replicas, in one sample."""

    def __init__(
        self, row: dict[int, DriftSample], places: dict[int, dict[str, int]], first_step: int
    ) -> None:
        self.row, self.first_step, self._places = row, first_step, places
        self.step = row[min(row)]["step"]
        self.layouts = {rank: layout for rank, sample in row.items() if (layout := sample["layout"])}
        self.evidence = {rank: sample["evidence"] for rank, sample in row.items() if "evidence" in sample}
        shared = [name for name in places[min(row)] if all(name in each for each in places.values())]
        self.names = [name for name in shared if differ(self._checksums(name)) and not self._is_stale(name)]

    @property
    def odd(self) -> set[int]:
        checksums = [self._checksums(name) for name in self.names]
        return odd_ranks({rank: tuple(each[rank] for each in checksums) for rank in self.row})

    @property
    def began_in_this_step(self) -> bool:
        return bool(self.evidence) and not any(differ(self.of(name, "before")) for name in self.names)

    def of(self, name: str, key: Literal["before", "gradients", "reduced", "states"]) -> dict[int, Any]:
        return {rank: each[key][self._places[rank][name]] for rank, each in self.evidence.items()}

    def first(self, name: str) -> dict[int, int]:
        return {rank: each["first"][self._places[rank][name]] for rank, each in self.layouts.items()}

    def groups(self, name: str) -> dict[int, int | None]:
        return {rank: _group_of(each, self._places[rank][name]) for rank, each in self.layouts.items()}

    def is_unheld(self, name: str) -> bool:
        return set(self.groups(name).values()) == {None}

    def is_held_by_some_only(self, name: str) -> bool:
        return len({group is None for group in self.groups(name).values()}) > 1

    def callers(self, kind: CallKind) -> dict[int, int]:
        return {
            rank: each["calls"][kind]["count"] if kind in each["calls"] else 0
            for rank, each in self.evidence.items()
        }

    def call_site(self, kind: CallKind) -> Place | None:
        """On the rank that has made most such calls."""
        calls = [each["calls"][kind] for _, each in sorted(self.evidence.items()) if kind in each["calls"]]
        return max(calls, key=lambda each: each["count"])["place"] if calls else None

    def uneven_calls(self, kind: CallKind) -> list[str]:
        counts = self.callers(kind)
        return [words.uneven_calls(kind, sides_of(counts), self.call_site(kind))] if differ(counts) else []

    def last_passes(self) -> dict[int, LastPass]:
        return {rank: each["last_pass"] for rank, each in self.evidence.items() if "last_pass" in each}

    def _is_stale(self, name: str) -> bool:
        """The model has replaced it, and only the optimizer still holds it. So it is no replica."""
        return (
            all(name in each.get("modelless", ()) for each in self.layouts.values())
            and set(self.of(name, "gradients").values()) == {None}
            and self._checksums(name) == self.first(name)
        )

    def _checksums(self, name: str) -> dict[int, int]:
        """Where each rank steps a part and then broadcasts it, only the start of a step can agree."""
        if self.is_held_by_some_only(name):
            return self.of(name, "before")
        return {rank: sample["checksums"][self._places[rank][name]] for rank, sample in self.row.items()}


def differ(values: Mapping[int, object]) -> bool:
    first = next(iter(values.values()), None)
    return any(each != first for each in values.values())


def explain(difference: Difference) -> Reason:
    return next(filter(None, (rule(difference) for rule in _RULES)), None) or _unexplained(difference)


def _unreduced_parameter(difference: Difference) -> Reason | None:
    reasons = difference.layouts[min(difference.row)].get("unreduced", {})
    names = [
        each for each in difference.names if each in reasons and differ(difference.of(each, "gradients"))
    ]
    if not names:
        return None
    why = reasons[names[0]]
    names = [each for each in names if reasons[each] == why]
    wrapped_at = difference.call_site("wrap")
    thawed_at = difference.call_site("thaw") if why == "frozen" else None
    added_at = difference.call_site("add-group") if why != "outside" else None
    sentence = words.unreduced_parameters(names, why, wrapped_at)
    return Reason("unreduced-parameter", [sentence], [thawed_at, added_at, wrapped_at], set(difference.row))


def _no_reduction(difference: Difference) -> Reason | None:
    steps = {
        rank: sample["evidence"]["unreduced_steps"]
        if "evidence" in sample
        else [sample["step"]] * (not sample["has_reduced"])
        for rank, sample in difference.row.items()
    }
    idle = [rank for rank, each in steps.items() if each]
    if not idle:
        return None
    step, around_ddp = min(steps[rank][0] for rank in idle), difference.row[idle[0]]["around_ddp"]
    if difference.evidence and difference.began_in_this_step:
        is_harmless = not any(differ(difference.of(name, "gradients")) for name in difference.names)
        if is_harmless or difference.step not in steps[idle[0]]:
            return None
        step = difference.step
    sentence = words.no_reduction(idle, None if step == difference.step else step, around_ddp is not None)
    last = difference.last_passes().get(idle[0])
    if last is not None and last["step"] == step:
        places = [around_ddp, last["forward"], last["backward"]]
        return Reason("no-reduction", [sentence, words.why_unreduced(last)], places, step=step)
    return Reason("no-reduction", [sentence], [around_ddp], step=step)


def _unreduced_backward(difference: Difference) -> Reason | None:
    passes = {rank: each for rank, each in difference.last_passes().items() if any(each["reduced"])}
    if not passes:
        return None
    last = passes[min(passes)]
    is_this_step = last["step"] == difference.step
    has_other_gradients = any(differ(difference.of(name, "gradients")) for name in difference.names)
    if is_this_step != difference.began_in_this_step or (is_this_step and not has_other_gradients):
        return None
    ranks = {rank for rank, each in passes.items() if each == last}
    sentences = [words.unreduced_backward(ranks, last), words.why_unreduced(last)]
    return Reason("unreduced-backward", sentences, [last["forward"], last["backward"]], ranks, last["step"])


def _held_by_some_only(difference: Difference) -> Reason | None:
    for name in filter(difference.is_held_by_some_only, difference.names):
        lacking = {rank for rank, group in difference.groups(name).items() if group is None}
        sentences = [words.not_in_the_optimizer(name, lacking), *difference.uneven_calls("add-group")]
        return Reason("different-optimizer-state", sentences, [difference.call_site("add-group")], lacking)
    return None


def _missing_state(difference: Difference) -> Reason | None:
    """Before the rates: a checkpoint that one rank alone has loaded brings its rate too."""
    for name in difference.names:
        states = difference.of(name, "states")
        lacking = {rank for rank, state in states.items() if not state}
        loads = difference.uneven_calls("load-optimizer")
        if lacking and lacking != states.keys():
            sentences = [words.no_state(name, lacking, difference.step), *loads]
            return Reason(
                "different-optimizer-state", sentences, _site(difference, "load-optimizer"), lacking
            )
        if differ(counts := {rank: state.get("step") for rank, state in states.items()}):
            sentences = [words.different_counts(name, sides_of(counts)), *loads]
            return Reason("different-optimizer-state", sentences, _site(difference, "load-optimizer"))
    return None


def _skipped_step(difference: Difference) -> Reason | None:
    """Samples are paired by the count of steps, and so are then from different turns of the loop."""
    counts = {rank: each["reductions"] for rank, each in difference.evidence.items()}
    if not (differ(counts) and any(differ(difference.of(name, "gradients")) for name in difference.names)):
        return None
    behind = {rank for rank, count in counts.items() if count > min(counts.values())}
    return Reason("skipped-step", [words.skipped_step(behind, sides_of(counts))], culprits=behind)


def _different_rates(difference: Difference) -> Reason | None:
    past = {rank: each["past_rates"] for rank, each in difference.evidence.items()}
    length = min(map(len, past.values()), default=0)
    candidates = [
        (difference.step - back + 1, {rank: each[-back] for rank, each in past.items()})
        for back in range(length, 0, -1)
    ]
    candidates.append((difference.step, {rank: each["rates"] for rank, each in difference.row.items()}))
    for step, rates in candidates:
        if differ(rates):
            sides = sides_of({rank: words.rates(each) for rank, each in rates.items()})
            sentences = [words.different_rates(sides, step), *difference.uneven_calls("schedule")]
            calls = difference.callers("schedule")
            culprits = _fewest(calls) if difference.odd == difference.row.keys() else None
            is_scheduled = max(calls.values(), default=0) > 1  # a scheduler steps once as it is made
            places = [difference.call_site("schedule")] * is_scheduled
            return Reason("different-rates", sentences, places, culprits, step)
    return None


def _different_hyperparameters(difference: Difference) -> Reason | None:
    for name in difference.names:
        groups = {
            rank: each["hyperparameters"][group]
            for rank, each in difference.evidence.items()
            if (group := difference.groups(name)[rank]) is not None
        }
        for key in sorted(set.intersection(*map(set, groups.values())) if groups else ()):
            if differ(values := {rank: each[key] for rank, each in groups.items()}):
                sentence = words.different_hyperparameter(key, name, sides_of(values))
                return Reason("different-hyperparameters", [sentence])
    return None


def _different_start(difference: Difference) -> Reason | None:
    names = difference.names
    if difference.call_site("wrap") and not differ(difference.callers("load-model")):
        # DDP has made them equal, so the first forward may have changed one that is not trained.
        names = [name for name in names if not difference.is_unheld(name)]
    if not any(differ(difference.first(name)) for name in names):
        return None
    sentences = [words.different_start(difference.first_step > 0), *difference.uneven_calls("load-model")]
    return Reason("different-start", sentences, _site(difference, "load-model"))


def _different_gradients(difference: Difference) -> Reason | None:
    for name in difference.names:
        gradients, reduced = difference.of(name, "gradients"), difference.of(name, "reduced")
        if not differ(gradients):
            continue
        clips = difference.uneven_calls("clip")
        if differ(reduced) or None in reduced.values():
            around_ddp = difference.row[min(difference.row)]["around_ddp"]
            is_from_backward = None not in reduced.values()
            sentences = [words.different_gradients(name, is_from_backward, around_ddp), *clips]
            return Reason("different-gradients", sentences, [around_ddp, *_site(difference, "clip")])
        changed = {rank for rank, each in gradients.items() if each != reduced[rank]}
        sentences = [words.changed_gradients(name, changed), *clips]
        culprits = changed if changed != gradients.keys() else None
        return Reason("different-gradients", sentences, [difference.call_site("clip")], culprits)
    return None


def _different_state(difference: Difference) -> Reason | None:
    """If the weights differed before this step, the state may only keep a gradient that differed earlier."""
    for name in difference.names if difference.began_in_this_step else ():
        states = difference.of(name, "states")
        keys = sorted({key for each in states.values() for key in each})
        if keys := [key for key in keys if differ({rank: each.get(key) for rank, each in states.items()})]:
            sentences = [
                words.different_state(name, keys, difference.step),
                *difference.uneven_calls("load-optimizer"),
            ]
            return Reason("different-optimizer-state", sentences, [difference.call_site("load-optimizer")])
    return None


def _local_update(difference: Difference) -> Reason | None:
    if not difference.evidence:
        return None
    unheld = list(filter(difference.is_unheld, difference.names))
    is_between_steps = difference.first_step == difference.step and not difference.began_in_this_step
    if not (unheld or is_between_steps):
        return None
    sentence = (
        words.changed_by_no_optimizer(unheld) if unheld else words.changed_between_steps(difference.step)
    )
    return Reason(
        "local-update", [sentence, *difference.uneven_calls("load-model")], _site(difference, "load-model")
    )


def _unexplained(difference: Difference) -> Reason:
    if not difference.evidence:
        return Reason("changed-later", [words.RATES_AGREE])
    has_other_state = any(differ(difference.of(name, "states")) for name in difference.names)
    kinds: list[CallKind] = ["clip", "load-optimizer", "load-model"]
    sentences = [
        words.unexplained(difference.step, difference.began_in_this_step, has_other_state),
        *(sentence for kind in kinds for sentence in difference.uneven_calls(kind)),
    ]
    return Reason("changed-later", sentences, [place for kind in kinds for place in _site(difference, kind)])


def _site(difference: Difference, kind: CallKind) -> list[Place | None]:
    """Only if the ranks have not made that call alike."""
    return [difference.call_site(kind)] * differ(difference.callers(kind))


def _fewest(counts: dict[int, int]) -> set[int] | None:
    return {rank for rank, count in counts.items() if count < max(counts.values())} or None


def _group_of(layout: ParameterLayout, place: int) -> int | None:
    return layout["groups"][place] if "groups" in layout else 0


# The first that yields decides. What makes the gradients differ comes before the gradients.
_RULES: list[Callable[[Difference], Reason | None]] = [
    _unreduced_parameter,
    _no_reduction,
    _unreduced_backward,
    _held_by_some_only,
    _skipped_step,
    _missing_state,
    _different_rates,
    _different_start,
    _different_hyperparameters,
    _different_gradients,
    _different_state,
    _local_update,
]
