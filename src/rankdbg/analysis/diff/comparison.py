"""Goes through two runs step by step, in the order of cause. The second may still be running."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable

from rankdbg.analysis.diff import buffers, grid, parameters, setup, skips
from rankdbg.analysis.diff.batches import Dealing
from rankdbg.analysis.diff.differences import Context, Difference
from rankdbg.analysis.diff.forward import Forward
from rankdbg.analysis.diff.gradients import Gradients
from rankdbg.analysis.diff.runs import Pass, Run, Step
from rankdbg.analysis.diff.updates import Updates
from rankdbg.analysis.diff.weights import Matching, best_prefixes
from rankdbg.analysis.findings import Note
from rankdbg.analysis.wording.diff import summary as words
from rankdbg.common.formats.snapshots import ComparisonSummary, Outcome, SetupDifference

Waiting = Generator[None, None, None]  # it yields while records are missing


class Comparison:
    def __init__(self, reference: Run, run: Run, measures_all: bool = False) -> None:
        """With `measures_all`, it goes on after the first difference, for the picture of the errors."""
        self.differences: list[Difference] = []
        self.steps: list[int] = []  # that were compared whole
        self._context = Context(reference, run)
        self._matching = Matching(self._context)
        self._measures_all = measures_all
        self._is_over = False
        self._shift = 0  # from the second run's steps to the first's
        self._doubt: Difference | None = None
        self._notes: list[Note] = []
        self._is_incomparable = False  # from here on, since the runs draw different random numbers
        self._setup: dict[tuple[str, str], SetupDifference] = {}
        self._awaited: tuple[Step, Step] | None = None  # the step whose passes are coming in
        self._ahead: dict[Pass, Forward] = {}
        self._progress = self._compare_all()

    @property
    def is_settled(self) -> bool:
        return self._is_incomparable or any(each.cause != "rounding" for each in self.differences)

    def advance(self, is_over: bool = False) -> None:
        self._is_over = is_over
        next(self._progress, None)

    def look_ahead(self, rank: int) -> Difference | None:
        """At the pass that a rank is in, without waiting for the rest of the step."""
        if self._awaited is None or self.is_settled or self._doubt or self._is_model_parallel():
            return None
        theirs, ours = self._awaited
        if (current := ours.latest.get(rank)) is None:
            return None
        differences: Iterable[Difference] = ()
        if current not in self._ahead:
            context = Context(*self._context.runs, self._context.is_alike, copy.copy(self._context.noise))
            dealing = Dealing(context, theirs.passes, [current])
            context.noise.is_exact &= dealing.is_identical
            differences = list(
                dealing.compare((bool(theirs.gradients) and skips.count_in(theirs) is None, False))
            )
            self._ahead[current] = Forward(context, dealing, is_whole=False)
        for each in differences or self._ahead[current].compare():
            is_new = each.cause != "rounding" or not self.differences
            if is_new and not each.is_in_doubt and each.cause != "different-draws":
                return dataclasses.replace(each, step=ours.number)
            if each.cause != "rounding":
                self._awaited = None  # only the whole step can tell
                break
        return None

    def conclude(self, difference: Difference) -> None:
        """With one that `look_ahead` has given."""
        if not self.is_settled:
            self._context.noise.is_exact = False
            self._add(difference)

    def _is_model_parallel(self) -> bool:
        wrappers = [run.wrappers for run in self._context.runs if run.size > 1]
        is_cut = any(
            held.block["is_guessed"] and shape == self._matching.shapes.get(name)
            for each in (self._matching.reference, self._matching.other)
            for name, shapes in each.tensors.items()
            for shape, held in shapes.items()
        )
        return not self._context.is_alike and (is_cut or any("DTensor" in each for each in wrappers))

    def _until(self, is_there: Callable[[], object]) -> Waiting:
        while not (self._is_over or is_there()):
            yield

    def _compare_all(self) -> Waiting:
        context, run, last = self._context, self._context.run, None
        yield from self._until(lambda: run.numbers and _has_begun(run, run.step(min(run.numbers))))
        if not (run.numbers and context.reference.numbers):
            return
        self._align()
        number = -1
        while not self._is_incomparable and (self._measures_all or not self.is_settled):
            yield from self._until(lambda: max(run.numbers) > number)
            if (number := min((each for each in run.numbers if each > number), default=-1)) < 0:
                return
            if number + self._shift in context.reference.numbers:
                context.step = number
                steps = context.reference.step(number + self._shift), run.step(number)
                yield from self._compare_step(steps, follows_unseen_steps=last != number - 1 and number > 0)
                last = number
            run.forget(number)
            context.reference.forget(number + self._shift)

    def _align(self) -> None:
        context, matching, runs = self._context, self._matching, self._context.runs
        firsts = [run.step(min(run.numbers)) for run in runs]
        names = map(parameters.at_the_start, runs, firsts)
        for run, prefix in zip(runs, best_prefixes(*names), strict=True):
            run.strip(prefix)
        context.is_alike, context.noise.is_exact = setup.is_alike(*runs), setup.is_exact(*runs)
        self._note_setup(setup.of_facts(*runs))
        self._shift = self._find_a_resume(firsts)
        for weights, first, shift in (
            (matching.reference, firsts[0], firsts[1].number + self._shift),
            (matching.other, firsts[1], firsts[0].number - self._shift),
        ):
            for number in sorted(
                each for each in weights.run.numbers if first.number <= each < shift and weights.run.is_stored
            ):
                weights.begin(weights.run.step(number))
                weights.end(weights.run.step(number))

    def _find_a_resume(self, firsts: list[Step]) -> int:
        """One run may begin with the weights that the other has after some steps."""
        for side in (0, 1):
            trial = Matching(self._context)
            whole, resumed = (trial.reference, trial.other)[:: 1 - 2 * side]
            resumed.begin(firsts[1 - side])
            whole.begin(firsts[side])
            if firsts[1 - side].number or (trial.are_equal() and not firsts[side].number):
                continue
            for number in sorted(whole.run.numbers) if whole.run.is_stored else ():
                whole.begin(whole.run.step(number))
                if whole.end(whole.run.step(number))[1] and trial.are_equal():
                    self._notes.append(
                        Note("resumed-run", words.resumed(resumed.run.name, whole.run.name, number))
                    )
                    return (number + 1) * (1 - 2 * side)
                if number != firsts[side].number:
                    whole.run.forget(number)
        return 0

    def _compare_step(self, steps: tuple[Step, Step], follows_unseen_steps: bool) -> Waiting:
        context, matching, (theirs, ours) = self._context, self._matching, steps
        size, sizes = context.run.size, (context.reference.size, context.run.size)
        is_resumed = bool(self._shift) and not self.steps

        def compare_starts(known: set[str], is_last_look: bool) -> set[str]:
            told = matching.reference.begin(theirs) | matching.other.begin(ours)
            told |= matching.other.tensors.keys() - matching.shapes.keys() if not self.steps else set()
            told = told if is_last_look else told & matching.other.tensors.keys()  # a second model may follow
            if told - known:
                self._take(matching.compare(told - known, follows_unseen_steps and not is_resumed))
            return told

        yield from self._until(
            lambda: not ours.starts or _has_begun(context.run, ours) or len(ours.gradients) == size
        )
        known = compare_starts(set(), is_last_look=False)
        self._awaited, self._ahead = steps, {}
        yield from self._until(lambda: len(ours.gradients) == size or self._has_moved_on(ours))
        self._awaited = None
        compare_starts(known, is_last_look=True)
        are_whole = len(theirs.gradients) == sizes[0], len(ours.gradients) == size
        dealing = Dealing(context, theirs.passes, ours.passes)
        context.noise.is_exact &= dealing.is_identical
        skipped = list(skips.compare(context, steps)) if all(are_whole) else []
        self._take(() if skipped else dealing.compare(are_whole))
        forward = Forward(context, dealing, is_whole=all(are_whole))
        self._take(forward.compare(), is_dealt_alike=dealing.is_alike)
        self._take(skipped)
        self._note_setup(
            setup.of_modules(context.reference, context.run, list(forward.order)) if not self.steps else ()
        )
        if not all(are_whole):
            note = Note("not-compared", words.cut_short(context.names[are_whole[0]], ours.number))
            self._notes += [note] if theirs.gradients or ours.gradients else []
            return
        gradients = Gradients(matching, steps, list(forward.order), "forward" in context.compared)
        may_be_drawn = gradients.have_drawn and not (forward.has_seen_draws or context.is_alike)
        self._take(
            dataclasses.replace(each, cause="different-draws") if may_be_drawn else each
            for each in gradients.compare()
        )
        self.steps.append(ours.number)
        yield from self._until(lambda: len(ours.updates) == size or self._has_moved_on(ours))
        if (len(theirs.updates), len(ours.updates)) == sizes:
            self._note_setup(setup.of_optimizers(*steps) if len(self.steps) == 1 else ())
            self._take(Updates(matching, steps).compare())
            self._take(buffers.compare(context, steps, dealing.is_alike))
            matching.note_errors()

    def _has_moved_on(self, step: Step) -> bool:
        """So a rank that has not told its part of this step never will."""
        return max(self._context.run.numbers) > step.number + 1

    def _take(self, differences: Iterable[Difference], is_dealt_alike: bool = False) -> None:
        for each in differences:
            if self.is_settled:
                if self._measures_all:
                    continue
                return
            each.step = each.step or self._context.step
            if each.is_in_doubt:
                self._doubt = self._doubt or each
            elif each.cause == "different-draws" and not is_dealt_alike:
                self._is_incomparable = True
                self._notes.append(Note("different-draws", words.draws(each.what, each.step)))
            elif each.cause == "rounding":
                self._context.noise.is_exact = False
                if not self.differences:
                    self._add(each)
            else:
                self._add(self._doubt or each)

    def _add(self, difference: Difference) -> None:
        if self.differences:
            difference.sentences.insert(0, words.BEYOND_ROUNDING)
        self.differences.append(difference)
        if self.is_settled:
            self._context.lists_what_is_left_out = False

    def _note_setup(self, differences: Iterable[SetupDifference]) -> None:
        for each in differences:
            self._setup.setdefault((each["topic"], each["name"]), each)

    @property
    def outcome(self) -> Outcome:
        if self.differences:
            return "differ"
        has_substance = self.steps and self._context.compared & {"forward", "backward"}
        return "agree" if has_substance and not self._is_incomparable else "cannot-compare"

    def notes(self) -> list[Note]:
        context, notes = self._context, []
        if self.outcome == "agree":
            largest = grid.largest(context.errors)
            text = words.agree(context.names, self.steps, context.noise.is_exact, largest)
            notes.append(Note("runs-agree", text))
        elif self.outcome == "cannot-compare" and not self._is_incomparable:
            text = words.nothing_in_common(
                context.names, [run.numbers for run in context.runs], bool(self.steps)
            )
            notes.append(Note("not-compared", text))
        notes += self._notes
        if self._setup:
            notes.append(Note("different-setup", words.setup(list(self._setup.values()), context.names)))
        if left_out := self._left_out():
            notes.append(Note("not-compared", words.left_out(left_out)))
        return notes

    def _left_out(self) -> dict[str, list[str]]:
        return {reason: list(names) for reason, names in self._context.left_out.items() if names}

    def summary(self) -> ComparisonSummary:
        return {
            "runs": list(self._context.names),
            "outcome": self.outcome,
            "steps": self.steps,
            "setup": list(self._setup.values()),
            "not_compared": [
                {"reason": reason, "names": names} for reason, names in self._left_out().items()
            ],
            "errors": grid.rows(self._context.errors),
        }


def _has_begun(run: Run, step: Step) -> bool:
    return len({each["rank"] for each in step.starts}) == run.size
