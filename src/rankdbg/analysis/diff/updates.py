"""Compares what a step has done to the weights."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from rankdbg.analysis.diff import parameters, setup, vectors
from rankdbg.analysis.diff.differences import Difference
from rankdbg.analysis.diff.noise import USELESS, unit_of
from rankdbg.analysis.diff.parameters import Pair, Tensors
from rankdbg.analysis.diff.runs import Step
from rankdbg.analysis.diff.weights import Matching
from rankdbg.analysis.wording.diff import common
from rankdbg.analysis.wording.diff import updates as words
from rankdbg.common.formats.snapshots import Cause
from rankdbg.common.protocol.trace import Group

_ELEMENTS_THAT_EVEN_OUT = 1024
_OF_MEANING = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha", "maximize")


def _changes(before: Tensors, after: Tensors) -> Tensors:
    return {
        name: {
            shape: held.since(before[name][shape]) for shape, held in shapes.items() if shape in before[name]
        }
        for name, shapes in after.items()
        if name in before
    }


class Updates:
    def __init__(self, matching: Matching, steps: tuple[Step, Step]) -> None:
        self._context, self._steps = matching.context, steps
        theirs, ours = matching.reference.end(steps[0]), matching.other.end(steps[1])
        self._weights = parameters.paired(theirs[1], ours[1], matching.shapes)
        self._pairs = parameters.paired(_changes(*theirs), _changes(*ours), matching.shapes)

    def compare(self) -> Iterator[Difference]:
        context, pairs = self._context, self._pairs
        limits = {name: self._limit(pair) for name, pair in pairs.items()}
        for name, pair in pairs.items():
            context.measure("update", name, pair.error)
        odd = [pair for name, pair in pairs.items() if pair.error > limits[name]]
        telling = [name for name in pairs if limits[name] <= USELESS]
        is_widespread = 2 * len(odd) > len(pairs)
        if certain := [pair for pair in odd if is_widespread or self._is_certain(pair)]:
            yield self._explain(max(certain, key=self._is_certain), odd, limits)
        elif caused := self._following_their_rates() or self._lacking_a_state():
            yield self._explain(caused[0], caused, dict.fromkeys(limits, 0.0))
        elif context.noise.is_exact and (unequal := parameters.first_unequal(pairs)):
            yield self._explain(unequal, [unequal], None)
        elif pairs and not telling and any(vectors.norm(each.vectors[0]) for each in pairs.values()):
            context.leave_out(words.LOST_IN_NOISE, [f"step {context.step}"])

    def _groups(self, pair: Pair) -> list[Group | None]:
        groups = []
        for step, held in zip(self._steps, (pair.reference, pair.other), strict=True):
            update, at = step.updates[min(held.copies[0].ranks)], held.block["group"]
            groups.append(update["groups"][at] if 0 <= at < len(update["groups"]) else None)
        return groups

    def _changed_settings(self, pair: Pair) -> dict[str, tuple[object, object]]:
        return {
            name: both for name, both in setup.changed_in(*self._groups(pair)).items() if name in _OF_MEANING
        }

    def _states(self, pair: Pair) -> list[bool]:
        return [bool(each and each["has_state"]) for each in self._groups(pair)]

    def _is_normalised(self, pair: Pair) -> bool:
        return not all(each and each["optimizer"] == "SGD" for each in self._groups(pair))

    def _rounding(self, pair: Pair) -> float:
        """A weight is rounded to its own size, which may dwarf its change."""
        unit = unit_of([pair.reference.block["dtype"], pair.other.block["dtype"]])
        change = vectors.norm(pair.vectors[0]) or vectors.norm(pair.vectors[1])
        return unit * vectors.norm(self._weights[pair.name].vectors[0]) / change if change else 0.0

    def _limit(self, pair: Pair) -> float:
        has_a_known_cause = self._changed_settings(pair) or len(set(self._states(pair))) > 1
        is_normalised = self._is_normalised(pair) and not (has_a_known_cause and self._evens_out(pair))
        return self._context.noise.for_an_update(pair.name, self._rounding(pair), is_normalised)

    def _evens_out(self, pair: Pair) -> bool:
        """In a bias, a third of the elements may have no true gradient, and Adam then moves them by noise."""
        return len(pair.other.block["shape"]) > 1 and pair.elements >= _ELEMENTS_THAT_EVEN_OUT

    def _is_certain(self, pair: Pair) -> bool:
        has_equal_gradients = self._context.noise.of_gradients.get(pair.name) == 0
        is_plain = not all(map(vectors.norm, pair.vectors)) or bool(pair.factor)
        return has_equal_gradients or not self._is_normalised(pair) or self._evens_out(pair) or is_plain

    def _following_their_rates(self) -> list[Pair]:
        """Other learning rates need no more proof than that the updates lean their way."""
        leanings, changed = [], []
        for pair in self._pairs.values():
            match self._changed_settings(pair).get("lr"):
                case (float(first), float(second)) if first and vectors.norm(pair.vectors[0]):
                    leanings.append((vectors.best_factor(*pair.vectors) - 1) / (second / first - 1))
                    changed.append(pair)
        return changed if changed and 0.5 < statistics.median(leanings) < 2 else []

    def _lacking_a_state(self) -> list[Pair]:
        """Only after a resume. At a first step, DeepSpeed has made an empty state and torch has not."""
        is_resumed = self._steps[0].number != self._steps[1].number
        pairs = [each for each in self._pairs.values() if is_resumed and len(set(self._states(each))) > 1]
        return pairs if vectors.error(*parameters.pooled(pairs)) > USELESS else []

    def _explain(self, pair: Pair, odd: list[Pair], limits: dict[str, float] | None) -> Difference:
        """With no limits, they differ only in their last bits."""
        names, (theirs, ours) = self._context.names, self._groups(pair)
        changed, limit = self._changed_settings(pair), limits[pair.name] if limits else 0.0
        factor = vectors.plain_factor(*parameters.pooled(odd), limit) if limits else None
        states = self._states(pair)
        cause: Cause = "different-update" if limits else "rounding"
        if theirs and ours and states[0] != states[1] and theirs["optimizer"] == ours["optimizer"]:
            cause = "different-optimizer-state"
        elif changed:
            cause = "different-rates" if "lr" in changed else "different-hyperparameters"
        sentences = [
            common.size(pair.error, limit, is_rounding=cause == "rounding"),
            words.GRADIENTS_EQUAL if pair.name in self._context.noise.of_gradients else "",
            common.how_many(len(odd), len(self._pairs), "updates") if limits else "",
            common.factor("They" if len(odd) > 1 else "It", factor, names),
            words.optimizers(theirs, ours, names),
            common.settings(changed, names, "The optimizer's "),
            words.state(states, names) if cause == "different-optimizer-state" else "",
            words.schedule(self._context.reference.size, self._context.run.size)
            if "lr" in changed and self._context.step
            else "",
        ]
        place = ours["place"] if ours else None
        return Difference(
            "update", cause, pair.name, pair.ranks(limit), words.what(pair.name), sentences, [place]
        )
