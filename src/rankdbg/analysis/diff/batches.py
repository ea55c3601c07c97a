"""Finds each row of one run's batches in the other's, by its content."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from operator import le

from rankdbg.analysis.diff import vectors
from rankdbg.analysis.diff.differences import Context, Difference
from rankdbg.analysis.diff.noise import unit_of
from rankdbg.analysis.diff.runs import Pass
from rankdbg.analysis.diff.vectors import Vector
from rankdbg.analysis.wording.diff import batches as words
from rankdbg.common.protocol.trace import PER_ROW, Input

_SAME, _OF_FLOAT32 = 1e-11, 4e-6

Row = list[Vector]  # for each input of the model


@dataclass(eq=False)
class Batch:
    """Rows, with the passes that have run on them. Under model parallelism, those are several."""

    rows: tuple[int, ...]
    passes: list[Pass]

    @property
    def kept(self) -> dict[int, int]:
        """The place of each row that has fingerprints."""
        return {self.rows[row]: at for at, row in enumerate(self.passes[0].kept) if row < len(self.rows)}


class _Index:
    """Numbers rows. Rounding may have changed a row of floats a little."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._sorted: list[tuple[float, int]] = []

    def add(self, row: Row) -> int:
        insort(self._sorted, (row[0][0], len(self.rows)))
        self.rows.append(row)
        return len(self.rows) - 1

    def find(self, row: Row, limits: list[float]) -> int | None:
        first, reach = row[0][0], 2 * limits[0] * vectors.norm(row[0])
        start = bisect_left(self._sorted, (first - reach, -1))
        near = self._sorted[start : bisect_right(self._sorted, (first + reach, len(self.rows)))]
        gaps = [(list(map(vectors.error, self.rows[number], row)), number) for _, number in near]
        close = [each for each in gaps if all(map(le, each[0], limits))]
        return min(close)[1] if close else None


class Dealing:
    """The rows of one step."""

    def __init__(self, context: Context, theirs: list[Pass], ours: list[Pass]) -> None:
        self._context = context
        self._theirs, self._ours = (
            [each for each in passes if each.batch["inputs"]] for passes in (theirs, ours)
        )
        self._has_inputs = bool(self._theirs and self._ours)
        self._fields = self._common_inputs() if self._has_inputs else []
        self._index, self._unmatched = _Index(), _Index()
        self._unknown_rows = count(-1, -1)
        self.reference = self._batches(theirs, 0)
        self.other = self._batches(ours, 1)

    def _common_inputs(self) -> list[tuple[Input, Input]]:
        """By name, but the first always: one run may pass it by keyword, and the other by place."""
        theirs, ours = self._theirs[0].batch["inputs"], self._ours[0].batch["inputs"]
        passes = self._theirs + self._ours
        names = set.intersection(*({each["name"] for each in one.batch["inputs"]} for one in passes))
        by_name = {each["name"]: each for each in theirs}
        common = [(by_name[each["name"]], each) for each in ours if each["name"] in names]
        return common if ours[0]["name"] in names else [(theirs[0], ours[0]), *common]

    def _rows_of(self, one: Pass, side: int) -> list[Row]:
        inputs = {each["name"]: each for each in one.batch["inputs"]}
        columns = [
            vectors.decode(inputs.get(each[side]["name"], one.batch["inputs"][0])["numbers"])
            for each in self._fields
        ]
        finite = [[number if abs(number) < 1e300 else 0.0 for number in column] for column in columns]
        return [
            [each[at : at + PER_ROW] for each in finite] for at in range(0, min(map(len, finite)), PER_ROW)
        ]

    def _batches(self, passes: list[Pass], side: int) -> list[Batch]:
        tight, loose = [_SAME] * len(self._fields), [_limit(*each) for each in self._fields]

        def number(row: Row) -> int:
            if (known := self._index.find(row, loose if side else tight)) is not None:
                return known
            if not side:
                return self._index.add(row)
            known = self._unmatched.find(row, tight)
            return len(self._index.rows) + (self._unmatched.add(row) if known is None else known)

        batches: dict[object, Batch] = {}
        for one in passes:
            if self._has_inputs and one.batch["inputs"]:
                rows = tuple(map(number, self._rows_of(one, side)))
            elif self._context.is_alike:  # then a rank's pass is that of its namesake
                rows = tuple(-1 - hash((one.rank, one.number, at)) % (1 << 60) for at in range(len(one.kept)))
            else:
                rows = (next(self._unknown_rows),)
            batches.setdefault((one.number, rows), Batch(rows, [])).passes.append(one)
        return list(batches.values())

    @property
    def is_alike(self) -> bool:
        """The runs have one layout, and each rank gets the same rows in both."""
        return self._context.is_alike and self._has_the_same_rows

    @property
    def _has_the_same_rows(self) -> bool:
        """Each pass of the second run has the rows of its namesake, in their order."""
        theirs = {(one.rank, one.number): each.rows for each in self.reference for one in each.passes}
        return all(
            theirs.get((one.rank, one.number)) == each.rows for each in self.other for one in each.passes
        )

    @property
    def is_identical(self) -> bool:
        """The passes have the same rows, and no rounding has changed those."""
        theirs = {(each.rank, each.number): each.batch["inputs"] for each in self._theirs}
        return self._has_the_same_rows and all(
            theirs.get((each.rank, each.number)) == each.batch["inputs"] for each in self._ours
        )

    def compare(self, are_whole: tuple[bool, bool]) -> Iterator[Difference]:
        """A run that has not finished the step may yet get the rows that it lacks."""
        if not self._has_inputs:
            if self._theirs or self._ours:
                self._context.leave_out(words.UNSEEN, ["the inputs"])
            return
        self._context.compared.add("input")
        theirs, ours = (
            [_counted(each, False), _counted(each, True)] for each in (self.reference, self.other)
        )
        if any(
            not (are_whole[0] and second - first) and not (are_whole[1] and first - second)
            for first in theirs
            for second in ours
        ):
            return
        yield self._explain(theirs[0], ours[0], are_whole[1])

    def _explain(self, theirs: Counter[int], ours: Counter[int], is_whole: bool) -> Difference:
        names, extra = self._context.names, ours - theirs
        odd = [one for each in self.other if not extra.keys().isdisjoint(each.rows) for one in each.passes]
        forms = [
            sorted({each.batch["inputs"][0]["form"] for each in side}) for side in (self._theirs, self._ours)
        ]
        is_unlike = forms[0] != forms[1] and bool(self._unmatched.rows)
        is_shared = len(self.other) < len(self._ours) and len(self.reference) == len(self._theirs)
        sentences = [
            words.counts(theirs.total(), ours.total(), (theirs & ours).total(), names)
            if is_whole
            else words.unmatched(extra.total(), ours.total(), names),
            words.other_forms(forms, names) if is_unlike else self._changed_input(),
            words.shared(names[1]) if is_shared and ours.total() < theirs.total() else "",
            words.advice(is_whole and theirs.total() != ours.total(), bool(theirs & ours)),
        ]
        if is_unlike:
            self._context.leave_out(words.UNLIKE, ["the inputs"])
        ranks, name = {each.rank for each in odd or self._ours}, self._fields[0][1]["name"]
        return Difference(
            "input",
            "different-batches",
            name,
            ranks,
            words.WHAT,
            sentences,
            [(odd or self._ours)[0].batch["place"]],
            is_unlike,
        )

    def _changed_input(self) -> str:
        """Where the rows are the same but for some of their inputs, such as the labels."""
        for row in self._unmatched.rows[:1]:
            limits = [_limit(*self._fields[0])] + [1e300] * (len(row) - 1)
            if (twin := self._index.find(row, limits)) is not None:
                errors = map(vectors.error, self._index.rows[twin], row)
                changed = [
                    each[1]["name"]
                    for each, error in zip(self._fields, errors, strict=True)
                    if error > _limit(*each)
                ]
                return words.changed(self._fields[0][1]["name"], changed)
        return ""


def _counted(batches: list[Batch], for_each_pass: bool) -> Counter[int]:
    return Counter(
        row for each in batches for row in each.rows * (len(each.passes) if for_each_pass else 1) if row >= 0
    )


def _limit(first: Input, second: Input) -> float:
    dtypes = first["dtype"], second["dtype"]
    return _OF_FLOAT32 + 3 * unit_of(dtypes) if any("float" in each for each in dtypes) else _SAME
