"""Walks through the modules' outputs in the order of their calls, and explains the first that differs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from rankdbg.analysis.diff import setup, vectors
from rankdbg.analysis.diff.batches import Dealing
from rankdbg.analysis.diff.differences import Context, Difference
from rankdbg.analysis.diff.noise import USELESS
from rankdbg.analysis.diff.outputs import Gap, Overlap, overlaps
from rankdbg.analysis.diff.runs import Key, key_of
from rankdbg.analysis.wording.diff import common
from rankdbg.analysis.wording.diff import forward as words
from rankdbg.common.formats.snapshots import Cause, Line
from rankdbg.common.protocol.trace import Tensor


class Forward:
    def __init__(self, context: Context, dealing: Dealing, is_whole: bool) -> None:
        """Unless the passes are whole, `compare` may be called again as they grow."""
        self.order: dict[str, None] = {}  # the modules, as their calls end
        self.has_seen_draws = False  # in an output that was equal all the same
        self._context = context
        self._is_whole = is_whole
        self._is_dealt_alike = dealing.is_alike
        self._batches = dealing.reference, dealing.other
        self._overlaps = list(overlaps(dealing.reference, dealing.other))
        self._walked = self._depth = 0
        self._last_equal: Gap | None = None
        self._skipped: list[str] = []  # since then
        self._split: Difference | None = None
        self._is_identical = self._is_dealt_alike and not context.noise.level
        self._changed: dict[str, dict[str, tuple[object, object]]] = {}

    def compare(self) -> Iterator[Difference]:
        context = self._context
        keys: list[dict[Key, Tensor]] = [{}, {}]
        for run, batches, known in zip(context.runs, self._batches, keys, strict=True):
            for one in (one for batch in batches for one in batch.passes):
                run.read(one)
                context.noise.note_dtypes(one.batch["dtypes"])
                known.update(one.tensors)
        theirs, ours = keys
        for key, tensor in islice(ours.items(), self._walked, None):
            self._walked += 1
            if (twin := theirs.get(key, tensor))["dtype"] != "float32" or tensor["dtype"] != "float32":
                context.noise.note_dtypes([tensor["dtype"], twin["dtype"]])
            if tensor["is_output"]:
                self.order[tensor["module"]] = None
                if difference := self._compare(key, tensor, ours, theirs):
                    yield difference
        if self._is_whole:
            modules = {key[0] for key in ours}
            context.leave_out(
                self._absent(1), (words.named(key[0]) for key in theirs if key[0] not in modules)
            )
            context.depth = self._depth
            if self._split is not None:
                yield self._split

    def _compare(
        self, key: Key, tensor: Tensor, ours: dict[Key, Tensor], theirs: dict[Key, Tensor]
    ) -> Difference | None:
        context, module = self._context, tensor["module"]
        changed = self._changed_settings(module)
        limit = context.noise.for_an_output(module, self._depth, bool(changed))
        again = (module, key[1] + 1, *key[2:])
        is_called_alike = not self._is_whole or (again in ours) == (again in theirs)
        gaps = self._gaps(key, limit) if is_called_alike else []
        if not gaps:
            is_absent = not any(each[0] == module for each in theirs)
            context.leave_out(self._absent(0) if is_absent else words.UNMATCHED, [words.named(module)])
            self._skipped.append(module)
            return None
        self._depth += 1
        overlap, worst = max(gaps, key=lambda each: each[1].error)
        if worst.is_split:
            self._note_split(worst, limit)
            return None
        context.measure("forward", module, worst.error)
        beyond = [gap for _, gap in gaps if gap.error > limit]
        unequal = [gap for _, gap in gaps if not gap.is_identical]
        if beyond or (unequal and changed and self._is_identical):
            return self._split or self._explain(overlap, worst, beyond or unequal, limit if beyond else 0)
        is_rounding = unequal and context.noise.is_exact
        difference = self._explain(overlap, worst, unequal, 0, is_rounding=True) if is_rounding else None
        if limit > USELESS:
            context.leave_out(common.DRIFTED, [words.named(module)])
        context.noise.accept(worst.error)
        self._is_identical &= not unequal
        self.has_seen_draws |= tensor["draws"] > 0
        self._last_equal, self._skipped, self._split = worst, [], None
        return difference

    def _gaps(self, key: Key, limit: float) -> list[tuple[Overlap, Gap]]:
        return [(each, gap) for each in self._overlaps if (gap := each.gap(key, limit))]

    def _absent(self, side: int) -> str:
        """Why a module of the other run is not in this one."""
        runs = self._context.runs
        is_compiled = "torch.compile" in runs[side].wrappers or not self._batches[side]
        return words.compiled_in(runs[side].name) if is_compiled else common.only_in(runs[1 - side].name)

    def _changed_settings(self, module: str) -> dict[str, tuple[object, object]]:
        if module not in self._changed:
            self._changed[module] = setup.changed_in_a_module(*self._context.runs, module)
        return self._changed[module]

    def _note_split(self, gap: Gap, limit: float) -> None:
        """It is healthy, if a reduction makes the outputs whole again."""
        tensor, adds_up = gap.tensors[1], gap.error <= limit
        module = tensor["module"]
        self._context.leave_out(words.SPLIT, [] if adds_up else [words.named(module)])
        if self._split is None:
            cause: Cause = "no-reduction" if adds_up else "different-output"
            sentences = [
                words.split(adds_up),
                "" if adds_up else self._inputs_sentence(tensor, limit),
                words.never_joined(adds_up),
            ]
            self._split = self._difference(
                cause, tensor, set(gap.ranks), words.output_of(module, self._type_of(module)), sentences
            )
            self._split.is_in_doubt = True

    def _explain(
        self, overlap: Overlap, gap: Gap, all_gaps: list[Gap], limit: float, is_rounding: bool = False
    ) -> Difference:
        context, tensor = self._context, gap.tensors[1]
        ranks, module = {rank for each in all_gaps for rank in each.ranks}, tensor["module"]
        before = [each["draws"] for each in self._last_equal.tensors] if self._last_equal else [0, 0]
        draws = [now["draws"] > then for now, then in zip(gap.tensors, before, strict=True)]
        origin = self._origin(overlap, tensor, limit)
        if origin is not None:
            tensor, gap = origin
            module = tensor["module"] if tensor["is_output"] or tensor["caller"] is None else tensor["caller"]
        is_in_a_caller = module != tensor["module"]
        changed = setup.changed_in(context.reference.call(module), context.run.call(module))
        factor = vectors.plain_factor(*gap.vectors) if limit else None
        sentences = [
            common.size(gap.error, limit, is_rounding),
            common.factor("It", factor, context.names),
            self._inputs_sentence(tensor, limit)
            if origin is None
            else words.origin(tensor, context.reference.call(tensor["module"]) is None, context.run.name),
            common.settings(changed, context.names, f"In {words.named(module)}, "),
            words.other_type(context.reference.call(module), context.run.call(module), context.names),
            words.modes([each["is_training"] for each in gap.tensors], context.names),
            words.skipped(self._skipped),
            words.BATCH_STATISTICS
            if "BatchNorm" in self._type_of(module) and not self._is_dealt_alike
            else "",
            words.draws(draws, context.names),
        ]
        cause: Cause = "rounding" if is_rounding else "different-output"
        if all(draws) and not is_rounding and not changed:
            cause = "different-draws"
        what = (
            words.code_of(module, tensor["module"])
            if is_in_a_caller
            else words.side_of(tensor, self._type_of(module))
        )
        difference = self._difference(cause, tensor, ranks, what, sentences)
        difference.name = module or self._type_of(module)
        return difference

    def _inputs_of(self, output: Tensor, overlap: Overlap) -> list[Tensor]:
        tensors = overlap.other.passes[0].tensors
        return [each for key, each in tensors.items() if key[:3] == (output["module"], output["call"], False)]

    def _origin(self, overlap: Overlap, output: Tensor, limit: float) -> tuple[Tensor, Gap] | None:
        """Where an input that differs already was first seen."""
        for given in self._inputs_of(output, overlap):
            gap = overlap.gap(key_of(given), limit)
            if gap and not gap.is_split and (gap.error > limit if limit else not gap.is_identical):
                return next(
                    each for each in overlap.other.passes[0].tensors.values() if each["slot"] == given["slot"]
                ), gap
        return None

    def _inputs_sentence(self, output: Tensor, limit: float) -> str:
        inputs = self._inputs_of(output, self._overlaps[0])
        gaps = [self._gaps(key_of(each), limit) for each in inputs]
        if not inputs:
            return words.EARLIER_OUTPUTS_EQUAL
        are_equal = all(gaps) and all(
            not gap.is_split and gap.error <= limit for each in gaps for _, gap in each
        )
        return words.INPUTS_EQUAL if are_equal else words.INPUTS_UNKNOWN

    def _type_of(self, module: str) -> str:
        call = self._context.run.call(module)
        return call["type"] if call else ""

    def _difference(
        self, cause: Cause, tensor: Tensor, ranks: set[int], what: str, sentences: list[str]
    ) -> Difference:
        run, module = self._context.run, tensor["module"]
        call = run.call(module, tensor["call"])
        places: list[Line | None] = [call and call["called_at"]]
        if call and tensor["is_output"]:
            places.insert(0 if self._calls_others(module) else 1, call["defined_at"])
        return Difference(
            "forward",
            cause,
            module or self._type_of(module),
            ranks,
            what,
            sentences,
            places,
            order=self._walked,
        )

    def _calls_others(self, module: str) -> bool:
        """Then their outputs were equal, and the cause is in its own lines."""
        return any(each["caller"] == module for each in self._batches[1][0].passes[0].tensors.values())
