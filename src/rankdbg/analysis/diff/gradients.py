"""Compares the gradients: as backward leaves them, and as the optimizer gets them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

from rankdbg.analysis.diff import parameters, vectors
from rankdbg.analysis.diff.differences import Difference
from rankdbg.analysis.diff.noise import USELESS
from rankdbg.analysis.diff.parameters import Pair, Tensors
from rankdbg.analysis.diff.runs import Run, Step, module_of
from rankdbg.analysis.diff.weights import Matching, Weights
from rankdbg.analysis.wording.diff import common
from rankdbg.analysis.wording.diff import gradients as words
from rankdbg.common.formats.snapshots import Cause
from rankdbg.common.protocol.trace import Fingerprints

_SHARE_OF_A_TYPICAL_GRADIENT = 0.1  # one that is truly 0, such as a key's bias has, is all noise


class _Side:
    def __init__(self, weights: Weights, step: Step) -> None:
        self.run, self.step = weights.run, step
        self.records = step.gradients
        self.first = step.gradients[min(step.gradients)]
        self.left, self.given = (self._gathered(weights, each) for each in ("left", "given"))
        self.is_final = self.first["is_final"] or not self.left
        self.left = self.left or self.given

    def _gathered(self, weights: Weights, moment: Literal["left", "given"]) -> Tensors:
        given = ((rank, each[moment]) for rank, each in self.records.items())
        return weights.with_ties(parameters.gathered(self.run, given))

    @property
    def has_tokens(self) -> bool:
        return any(
            "float" not in each["dtype"] for one in self.step.passes for each in one.batch["inputs"][:1]
        )

    def loss(self) -> float:
        """Summed over the passes, and averaged over the ranks."""
        return sum(sum(vectors.decode(each["losses"])) for each in self.records.values()) / len(self.records)

    def passes(self) -> int:
        return len(vectors.decode(self.first["losses"]))

    def factors(self) -> dict[int, float]:
        """What each rank has multiplied its gradients by, between backward and the step."""
        found = {}
        for rank, each in self.records.items():
            if each["left"] and each["given"] and each["left"]["table"] == each["given"]["table"]:
                left, given = (_projections_in(self.run, rank, one) for one in (each["left"], each["given"]))
                if factor := 1.0 if left == given else vectors.plain_factor(left, given, 0.01):
                    found[rank] = factor
        return found if len(found) == len(self.records) else {}


def _projections_in(run: Run, rank: int, fingerprints: Fingerprints) -> list[float]:
    tensors = parameters.gathered(run, [(rank, fingerprints)])
    return [number for shapes in tensors.values() for held in shapes.values() for number in held.vector]


class Gradients:
    def __init__(
        self, matching: Matching, steps: tuple[Step, Step], order: list[str], were_outputs_equal: bool
    ) -> None:
        """`order` has the modules as their calls have ended. Backward goes the other way."""
        self._matching, self._context = matching, matching.context
        self._sides = _Side(matching.reference, steps[0]), _Side(matching.other, steps[1])
        self._were_outputs_equal = were_outputs_equal
        places = {module: at for at, module in enumerate(order)}
        names = sorted(matching.shapes, key=lambda name: places.get(module_of(name), -1))
        self._shapes = {name: matching.shapes[name] for name in reversed(names)}
        records = [each for side in self._sides for each in side.records.values()]
        self._context.noise.note_dtypes(dtype for each in records for dtype in each["dtypes"])
        self._error_at_kinks = self._context.noise.level * any(each["has_kinks"] for each in records)
        self.have_drawn = all(side.first["has_drawn"] for side in self._sides)

    def compare(self) -> Iterator[Difference]:
        context, (theirs, ours) = self._context, self._sides
        left, given = self._paired(theirs.left, ours.left), self._paired(theirs.given, ours.given)
        odd_left, odd_given = self._odd_ones(left), self._odd_ones(given)
        if not (theirs.is_final and ours.is_final):  # the loop may yet have reduced, divided or unscaled them
            if given and not odd_given:
                left, odd_left = given, []
            elif any(each.other.disagrees(0) or each.reference.disagrees(0) for each, _ in odd_left):
                is_reduced_later = all(map(self._is_equal_once_reduced, *zip(*odd_left, strict=True)))
                if is_reduced_later and not any(
                    each.other.disagrees(limit) != each.reference.disagrees(limit)
                    for each, limit in odd_given
                ):
                    odd_left = []
                elif given:
                    left, odd_left = given, odd_given
        for name, pair in left.items():
            context.measure("backward", name, pair.error)
        yield from self._missing()
        if odd_left:
            yield self._explain(left, odd_left)
        elif context.noise.is_exact and (unequal := parameters.first_unequal(left)):
            sentence = common.size(unequal.error, 0, is_rounding=True)
            yield self._difference("rounding", unequal.name, unequal.ranks(0), [sentence])
        if odd_given:
            yield self._explain_a_change(given, odd_given)
        for name, pair in (given or left).items():
            known = context.noise.of_gradients
            known[name] = max(known.get(name, 0), vectors.error(*pair.vectors))

    def _paired(self, reference: Tensors, other: Tensors) -> dict[str, Pair]:
        return parameters.paired(reference, other, self._shapes, _SHARE_OF_A_TYPICAL_GRADIENT)

    def _odd_ones(self, pairs: dict[str, Pair]) -> list[tuple[Pair, float]]:
        context, noise, odd = self._context, self._context.noise, []
        before = noise.level
        for pair in pairs.values():
            limit = noise.for_a_gradient(context.depth, self._error_at_kinks)
            if pair.error > limit:
                odd.append((pair, limit))
            elif limit > USELESS:
                context.leave_out(common.DRIFTED, [pair.name])
            elif not odd:
                noise.accept(min(pair.error, noise.for_a_gradient(context.depth)) / 2)
        noise.level = before
        # A common factor is no work of a kink's, and needs less to show.
        both, smooth = parameters.pooled(pairs.values()), noise.for_a_gradient(context.depth)
        if not odd and vectors.error(*both) > smooth and vectors.plain_factor(*both):
            return [(pair, smooth) for pair in pairs.values() if pair.error > smooth]
        return odd

    def _is_equal_once_reduced(self, pair: Pair, limit: float) -> bool:
        theirs, ours = pair.reference.over_the_ranks(), pair.other.over_the_ranks()
        return any(vectors.error(one, other) <= limit for one in theirs for other in ours)

    def _missing(self) -> Iterator[Difference]:
        for has, lacks in (self._sides, self._sides[::-1]):
            for name, shape in self._shapes.items() if lacks.left else ():
                held = has.left.get(name, {}).get(shape)
                if held and name not in lacks.left and vectors.norm(held.vector):
                    sentence = words.missing(has.run.name, lacks.run.name)
                    yield self._difference("no-gradient", name, set(self._sides[1].records), [sentence])
                    return

    def _explain(self, pairs: dict[str, Pair], odd: list[tuple[Pair, float]]) -> Difference:
        context, (theirs, ours) = self._context, self._sides
        (pair, limit), ties = odd[0], [self._matching.tie_of(each.name) for each, _ in odd]
        tie = ties[0] if all(ties) else ""
        common_factor = (
            vectors.plain_factor(*parameters.pooled(pairs.values()), limit)
            if len(odd) > len(pairs) / 2
            else None
        )
        apart = [
            side.run.name
            for side, held in ((theirs, pair.reference), (ours, pair.other))
            if held.disagrees(limit)
        ]
        factor = pair.factor
        cause: Cause = "different-gradients"
        sentences = [common.size(pair.error, limit)]
        if common_factor:
            cause = "scaled-gradients"
            sentences += [
                words.scaled(common_factor, self._known_ratios(), context.names, limit),
                (words.unscaled(common_factor) if ours.first["skips"] is not None and ours.is_final else "")
                or words.losses(common_factor, (theirs.loss(), ours.loss()), self._known_ratios(), limit),
            ]
        else:
            sentences += [
                common.factor("It", factor, context.names),
                common.how_many(len(odd), len(pairs), "gradients"),
            ]
        if tie:
            cause = "tied-weight"
            sentences.append(tie)
        elif len(apart) == 1:
            adds_up = self._is_equal_once_reduced(pair, limit)
            cause = "no-reduction" if adds_up else cause
            sentences.append(words.unreduced(apart[0], adds_up))
        elif not common_factor:
            is_first = pair is next(iter(pairs.values()))
            splits = [side.passes() * side.run.size for side in self._sides]
            sentences += [
                "" if is_first and factor else words.origin(self._were_outputs_equal, is_first),
                words.splits(splits, context.names) if is_first and ours.has_tokens else "",
            ]
        return self._difference(cause, pair.name, pair.ranks(limit), sentences)

    def _difference(self, cause: Cause, name: str, ranks: set[int], sentences: list[str]) -> Difference:
        places = [self._sides[1].first["backward_at"], self._context.run.called_at(name)]
        return Difference("backward", cause, name, ranks, words.what(name), sentences, places)

    def _known_ratios(self) -> dict[str, float]:
        theirs, ours = self._sides
        sizes, passes = ours.run.size / theirs.run.size, (ours.passes() or 1) / (theirs.passes() or 1)
        return {words.WORLD_SIZES: sizes, words.PASSES: passes, words.BOTH: sizes * passes}

    def _explain_a_change(self, pairs: dict[str, Pair], odd: list[tuple[Pair, float]]) -> Difference:
        (pair, limit), ours = odd[0], self._sides[1]
        factors = [side.factors() for side in self._sides]
        is_uneven = [
            bool(each) and not math.isclose(min(each.values()), max(each.values()), rel_tol=0.01)
            for each in factors
        ]
        sentences = [
            common.size(pair.error, limit),
            words.EQUAL_AFTER_BACKWARD,
            common.how_many(len(odd), len(pairs), "gradients"),
        ]
        sentences += [
            words.factors(each, name) for each, name in zip(factors, self._context.names, strict=True) if each
        ]
        sentences.append(words.UNEVEN if any(is_uneven) else "")
        places = [ours.first["clipped_at"], ours.first["step_at"]]
        cause: Cause = "uneven-scaling" if any(is_uneven) else "changed-gradients"
        return Difference(
            "update", cause, pair.name, pair.ranks(limit), words.what_is_given(pair.name), sentences, places
        )
