"""Writes the tools' answers. Each is bounded, however many ranks the job has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from rankdbg.api import Comparison, JobStatus, Location, RankGroup
from rankdbg.common.domain import ranksets
from rankdbg.common.domain.members import merged, who
from rankdbg.common.formats import redaction
from rankdbg.frontends.console.reply import printable

T = TypeVar("T")

MOST_GROUPS = 8
_MOST_FRAMES = 12
_LINES_AROUND = 3
_LONGEST_LINE, _LONGEST_PART = 480, 4400


def joined(parts: Iterable[str], environment: Mapping[str, str]) -> str:
    """Secrets are hidden before anything is cut, since half of one could not be recognised."""
    cleaned = (printable(redaction.scrub(each, environment)) for each in parts if each)
    return "\n\n".join(
        _cut("\n".join(_cut(line, _LONGEST_LINE) for line in each.split("\n")), _LONGEST_PART)
        for each in cleaned
    )


def places(status: JobStatus) -> str:
    groups = merged(status.threads, lambda each: (each.state, each.place, each.detail))
    groups.sort(key=lambda group: all(each.id != status.focus for each in group))
    lines = []
    for group in groups[:MOST_GROUPS]:
        first = group[0]
        state = first.detail if first.state == "waiting" else "failed" if first.fatal else first.state
        detail = f": {first.detail}" if first.state == "stopped" and first.detail else ""
        lines.append(
            f"{_cut(who(group), 80)} {state}{f' at {_place(first.place)}' if first.place else ''}{detail}"
        )
    return "\n".join([*lines, *_rest(groups, "groups of ranks")])


def excerpt(source: str, line: int) -> str:
    numbered = list(enumerate(source.split("\n"), 1))[max(line - 1 - _LINES_AROUND, 0) : line + _LINES_AROUND]
    return "\n".join(f"{'->' if number == line else '  '}{number:>5}  {text}" for number, text in numbered)


def values(title: str, groups: Sequence[RankGroup[str]]) -> str:
    """Errors come first, and then the smallest groups, since the odd ranks are what one looks for."""
    shown = sorted(groups, key=lambda each: (not each.error, len(each.ranks)))[:MOST_GROUPS]
    lines = [
        f"  {_ranks(each)}: {each.error or each.value}{f' (printed {each.output!r})' * bool(each.output)}"
        for each in sorted(shown, key=lambda each: each.ranks)
    ]
    return "\n".join([title, *lines, *_rest(groups, "values")])


def comparison(source: str, compared: Comparison) -> str:
    lines = [
        values(f"`{source}` is {'identical' if compared.is_identical else 'as follows'}:", compared.groups)
    ]
    lines += [
        f"  {each.path or 'The value'} differs on {ranksets.describe_briefly(each.ranks)}: {each.text}"
        for each in compared.differences[:MOST_GROUPS]
    ]
    if compared.skipped:
        lines.append(f"Not compared: {', '.join(compared.skipped[:MOST_GROUPS])}")
    if compared.running:
        lines.append(f"Left out, since they are running: {ranksets.describe_briefly(compared.running)}")
    return "\n".join(lines)


def stacks(groups: Sequence[RankGroup[tuple[Location, ...]]]) -> str:
    lines = []
    for each in sorted(groups, key=lambda each: len(each.ranks))[:MOST_GROUPS]:
        lines.append(f"{_ranks(each)}, innermost first: {each.error}".rstrip())
        lines += [f"  {_place(frame)}" for frame in (each.value or ())[:_MOST_FRAMES]]
    return "\n".join([*lines, *_rest(groups, "stacks")])


def _ranks(group: RankGroup[T]) -> str:
    return _cut(" / ".join(filter(None, [ranksets.describe(group.ranks), group.within])), 80)


def _place(place: Location) -> str:
    return f"{place.file}:{place.line} in {place.function}"


def _rest(all_of_them: Sequence[object], things: str) -> list[str]:
    return [f"  and {len(all_of_them) - MOST_GROUPS} more {things}"] * (len(all_of_them) > MOST_GROUPS)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} ..."
