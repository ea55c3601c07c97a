"""Matches the parameters of two runs, and compares the weights that they begin with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from rankdbg.analysis.diff import parameters, vectors
from rankdbg.analysis.diff.differences import Context, Difference
from rankdbg.analysis.diff.noise import unit_of
from rankdbg.analysis.diff.parameters import Held, Pair, Shape, Tensors
from rankdbg.analysis.diff.runs import Run, Step, module_of
from rankdbg.analysis.wording.diff import common
from rankdbg.analysis.wording.diff import weights as words
from rankdbg.common.formats.snapshots import Cause, Line

_OF_THE_PROJECTION = 4e-6  # its own rounding, for weights of 16 bits
_AFTER_UNSEEN_STEPS = 0.05
_DEEPEST_WRAPPER = 3


def best_prefixes(first: Collection[str], second: Collection[str]) -> tuple[str, str]:
    """What to strip from each run's names, so that most of them match."""

    def prefixes(names: Collection[str]) -> list[str]:
        depths = range(1, _DEEPEST_WRAPPER + 1)
        return sorted(
            {".".join(name.split(".")[:depth]) + "." for name in names for depth in depths}, key=len
        )

    def below(prefix: str, names: Collection[str]) -> set[str]:
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    if 2 * len(set(first).intersection(second)) >= min(len(first), len(second)):
        return "", ""
    choices = [
        ("", ""),
        *((each, "") for each in prefixes(first)),
        *(("", each) for each in prefixes(second)),
    ]
    choices += [(one, other) for one in _tops(first) for other in _tops(second)]
    matches = {each: len(below(each[0], first) & below(each[1], second)) for each in choices}
    best = max(matches, key=matches.__getitem__)
    return best if 2 * matches[best] > min(len(first), len(second)) else ("", "")


def _tops(names: Collection[str]) -> list[str]:
    return sorted({name.partition(".")[0] + "." for name in names})


class Weights:
    """Those of one run, as they stand."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.tensors: Tensors = {}
        self.ties: dict[str, str] = {}
        self.place: Line | None = None

    def begin(self, step: Step) -> set[str]:
        """Returns the names that the step tells anew."""
        renamed = self.run.renamed
        for start in step.starts:
            self.ties.update({renamed(name): renamed(first) for name, first in start["ties"].items()})
            self.place = start["place"]
        told = self.with_ties(parameters.at_the_start(self.run, step))
        self.tensors.update(told)
        return set(told)

    def end(self, step: Step) -> tuple[Tensors, Tensors]:
        """Returns them before and after its update."""
        updates = ((rank, each["weights"]) for rank, each in step.updates.items())
        before, after = self.tensors, self.with_ties(parameters.gathered(self.run, updates))
        self.tensors = {**before, **after}
        return before, after

    def with_ties(self, tensors: Tensors) -> Tensors:
        return {**tensors, **{name: tensors[first] for name, first in self.ties.items() if first in tensors}}

    def tied_to(self, name: str) -> set[str]:
        first = self.ties.get(name, name)
        return {first, *(each for each, to in self.ties.items() if to == first)} - {name}


class Matching:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.reference, self.other = Weights(context.reference), Weights(context.run)
        self.shapes: dict[str, Shape] = {}  # of the parameters that can be compared

    def are_equal(self) -> bool:
        pairs = [self._pair(name) for name in self.other.tensors if name in self.reference.tensors]
        return any(pairs) and all(pair.error <= _limit(pair) for pair in pairs if pair)

    def compare(self, names: set[str], follows_unseen_steps: bool) -> Iterator[Difference]:
        context, differing = self.context, []
        for weights, others in ((self.reference, self.other), (self.other, self.reference)):
            only = [name for name in weights.tensors if name in names and name not in others.tensors]
            context.leave_out(common.only_in(weights.run.name), only)
        for name in (each for each in self.other.tensors if each in names and each in self.reference.tensors):
            if (pair := self._pair(name)) is None:
                context.leave_out(words.OTHER_SHAPES, [name])
                continue
            limit = (
                _AFTER_UNSEEN_STEPS if follows_unseen_steps and not context.noise.is_exact else _limit(pair)
            )
            if pair.error > limit and (reason := self._excuse(pair, limit)):
                context.leave_out(reason, [name])
                continue
            if pair.error > limit or (context.noise.is_exact and not pair.is_identical):
                differing.append((pair, limit))
            if pair.error <= limit or not self._may_be_the_ranks_own(pair, limit):
                self.shapes[name] = tuple(pair.other.block["shape"])
            context.measure("initial", name, pair.error)
        drift = self.note_errors()
        if differing and not (
            follows_unseen_steps and not context.noise.is_exact and drift <= _AFTER_UNSEEN_STEPS
        ):
            yield self._explain(differing, follows_unseen_steps)

    def note_errors(self) -> float:
        """They add to the next step's noise. Returns the error of all weights together."""
        by_module = defaultdict(list)
        pairs = parameters.paired(self.reference.tensors, self.other.tensors, self.shapes)
        for pair in pairs.values():
            by_module[module_of(pair.name)].append(pair)
        noise = self.context.noise
        noise.of_weights = {name: vectors.error(*parameters.pooled(each)) for name, each in by_module.items()}
        noise.level = vectors.error(*parameters.pooled(pairs.values()))
        return noise.level

    def tie_of(self, name: str) -> str:
        """A sentence, if only one run has tied it."""
        for weights, others in ((self.reference, self.other), (self.other, self.reference)):
            if extra := weights.tied_to(name) - others.tied_to(name):
                return words.tied(name, min(extra), weights.run.name, others.run.name)
        return ""

    def _pair(self, name: str) -> Pair | None:
        theirs, ours = self.reference.tensors[name], self.other.tensors[name]
        shapes = [
            shape for shape in ours if shape in theirs and ours[shape].is_whole and theirs[shape].is_whole
        ]
        pairs = [Pair(name, theirs[shape], ours[shape]) for shape in shapes]
        return min(
            [each for each in pairs if not _is_guessed(each)] or pairs,
            key=lambda each: each.error,
            default=None,
        )

    def _excuse(self, pair: Pair, limit: float) -> str:
        def whole(held: Held) -> vectors.Vector:
            return held.over_the_ranks()[1] if held.disagrees(limit) else held.vector

        if _is_guessed(pair):
            return words.CUT_OTHERWISE
        adds_up = vectors.error(whole(pair.reference), whole(pair.other)) <= limit
        return words.PARTIAL_SUMS if adds_up and self._may_be_the_ranks_own(pair, limit) else ""

    def _may_be_the_ranks_own(self, pair: Pair, limit: float) -> bool:
        """As an expert or a stage of a pipeline is. Only a wrapper says that ranks ought to hold the same."""
        sides = ((pair.reference, self.reference.run), (pair.other, self.other.run))
        is_own = any(held.disagrees(limit) and run.wrappers == "none" for held, run in sides)
        return is_own and not self.context.is_alike

    def _explain(self, differing: list[tuple[Pair, float]], follows_unseen_steps: bool) -> Difference:
        context = self.context
        certain = [each for each in differing if each[0].name in self.shapes]
        pair, limit = next((each for each in certain if self.tie_of(each[0].name)), (certain or differing)[0])
        tie = self.tie_of(pair.name)
        seeds = [run.facts["seed"].get("of rank 0") for run in context.runs]
        sentences = [
            common.size(pair.error, limit),
            common.factor("It", pair.factor, context.names),
            tie,
            common.how_many(len(differing), len(self.other.tensors), "weights"),
            words.ranks_disagree(context.run.name) if pair.other.disagrees(limit) else "",
            words.seeds(seeds, context.names) if seeds[0] != seeds[1] and not follows_unseen_steps else "",
            words.UNSEEN_STEPS if follows_unseen_steps else "",
        ]
        what = words.what(pair.name, follows_unseen_steps)
        cause: Cause = "tied-weight" if tie else "different-start"
        return Difference(
            "initial", cause, pair.name, pair.ranks(limit), what, sentences, [self.other.place], not certain
        )


def _is_guessed(pair: Pair) -> bool:
    return pair.reference.block["is_guessed"] or pair.other.block["is_guessed"]


def _limit(pair: Pair) -> float:
    dtypes = {pair.reference.block["dtype"], pair.other.block["dtype"]}
    return _OF_THE_PROJECTION + 3 * unit_of(dtypes) * (len(dtypes) > 1)
