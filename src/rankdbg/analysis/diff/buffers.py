"""Compares what a checkpoint holds beside the parameters, such as a batch norm's statistics."""

from __future__ import annotations

from collections.abc import Iterator

from rankdbg.analysis.diff import parameters
from rankdbg.analysis.diff.differences import Context, Difference
from rankdbg.analysis.diff.runs import Step
from rankdbg.analysis.wording.diff import common
from rankdbg.analysis.wording.diff import updates as words

_SHARE_OF_A_TYPICAL_BUFFER = 0.1  # a running mean may be all noise


def compare(context: Context, steps: tuple[Step, Step], is_dealt_alike: bool) -> Iterator[Difference]:
    """A rank fills its buffers from its own rows, so they match only if those do."""
    if unnamed := max(each["unnamed"] for step in steps for each in step.updates.values()):
        context.leave_out(words.IN_NO_MODULE, [words.unnamed(unnamed)])
    theirs, ours = (
        parameters.gathered(run, ((rank, each["buffers"]) for rank, each in step.updates.items()))
        for run, step in zip(context.runs, steps, strict=True)
    )
    shapes = {name: next(iter(held)) for name, held in ours.items()}
    limit = context.noise.for_a_gradient(context.depth)
    for name, pair in parameters.paired(theirs, ours, shapes, _SHARE_OF_A_TYPICAL_BUFFER).items():
        if pair.error > limit and is_dealt_alike:
            ranks, places = pair.ranks(limit), [context.run.called_at(name)]
            sentences = [common.size(pair.error, limit), words.OF_A_BUFFER]
            yield Difference("update", "different-update", name, ranks, words.buffer(name), sentences, places)
            return
        if pair.error > limit:
            context.leave_out(words.OF_OTHER_ROWS, [name])
