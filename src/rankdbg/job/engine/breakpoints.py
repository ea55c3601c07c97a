"""Finds the lines of a code object that breakpoints apply to, and counts their hits."""

from __future__ import annotations

import dis
from types import CodeType, FrameType
from typing import Any, Dict, Iterator, List, NamedTuple

from rankdbg.common.domain import hit_counts
from rankdbg.common.protocol.messages import BreakpointSpec
from rankdbg.job.code import variants
from rankdbg.job.engine import functions
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.frames import cell_paths, is_hidden, is_user, real_path

# Before 3.12 each of these is a function, whose first line would be hit once per element.
COMPREHENSIONS = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_PROLOGUE = frozenset(
    {"RESUME", "MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "GEN_START", "EXTENDED_ARG"}
)


class Breakpoint:
    def __init__(self, spec: BreakpointSpec) -> None:
        self.spec = spec
        self.has_been_false = False
        self._hits = 0
        self._spent = False
        self._is_due = hit_counts.parse(spec.get("hit_condition") or ">0")

    def count_hit(self) -> bool:
        """Note that the line was reached with its condition true. Says whether that calls for action."""
        self._hits += 1
        if self._spent or not self._is_due(self._hits):
            return False
        self._spent = self.spec.get("temporary", False) or "step" in self.spec
        return True


class Site(NamedTuple):
    """A breakpoint in one code object."""

    breakpoint: Breakpoint
    reentries: list[range]  # bytecode that is on its line, but not the start of its statement

    def is_entered(self, frame: FrameType) -> bool:
        return not any(frame.f_lasti in offsets for offsets in self.reentries)


Sites = Dict[int, List[Site]]
_NO_SITES: Sites = {}


class BreakpointTable:
    """Never changed once built, so the job's threads read it without a lock."""

    def __init__(self, specs: list[BreakpointSpec], previous: BreakpointTable | None = None) -> None:
        kept = (
            {point.spec["id"]: point for point in previous.breakpoints if point.spec in specs}
            if previous
            else {}
        )
        self.breakpoints: list[Breakpoint] = [kept.get(spec["id"]) or Breakpoint(spec) for spec in specs]
        self.files = {_file_of(spec) for spec in specs if "file" in spec}
        self.function_names = {name for spec in specs for name in _function_names(spec)}
        # Keyed by id, since hashing code is slow. Holding the code keeps its id taken.
        self._sites: dict[int, tuple[CodeType, Sites]] = {}

    def sites(self, frame: FrameType) -> Sites:
        return self.sites_in(frame.f_code, frame.f_globals)

    def sites_in(self, code: CodeType, module_globals: dict[str, Any]) -> Sites:
        known = self._sites.get(id(code))
        if known is None:
            if code.co_name not in self.function_names and real_path(code.co_filename) not in self.files:
                return _NO_SITES
            sites: Sites = {}
            for line, site in self._find_sites(code, module_globals):
                sites.setdefault(line, []).append(site)
            known = self._sites[id(code)] = (code, sites)
        return known[1]

    def _find_sites(self, code: CodeType, module_globals: dict[str, Any]) -> Iterator[tuple[int, Site]]:
        if is_hidden(code.co_filename):
            return
        runs = _line_runs(code)
        for point in self.breakpoints:
            spec = point.spec
            if "file" not in spec:
                if _begins_in(spec, code, module_globals):
                    start = _first_offset(code, runs)
                    line = next((line for line, offsets in runs if offsets.stop > start), code.co_firstlineno)
                    yield line, Site(point, [range(start + 1, len(code.co_code))])
            elif _file_of(spec) == real_path(code.co_filename):
                if (line := revisions.line_in(code, spec["line"]) or 0) == 0 or variants.is_ours(code):
                    continue
                end_line = line + spec.get("end_line", spec["line"]) - spec["line"]
                repeats_per_element = code.co_name in COMPREHENSIONS and code.co_firstlineno == line
                if not repeats_per_element and any(number == line for number, _ in runs):
                    yield line, Site(point, _reentries(runs, line, end_line))


def _file_of(spec: BreakpointSpec) -> str:
    """A cell that is run again gets a new number."""
    return cell_paths.get(spec["file"], spec["file"])


def _first_offset(code: CodeType, runs: list[tuple[int, range]]) -> int:
    if (ours := revisions.lines_of_ours.get(id(code))) is not None:
        return next(offsets.start for line, offsets in runs if line > ours)
    return next(op.offset for op in dis.get_instructions(code) if op.opname not in _PROLOGUE)


def _line_runs(code: CodeType) -> list[tuple[int, range]]:
    """The code's bytecode, cut wherever the line changes."""
    starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line is not None]
    ends = [offset for offset, _ in starts[1:]] + [len(code.co_code)]
    return [(line, range(start, end)) for (start, line), end in zip(starts, ends)]


def _reentries(runs: list[tuple[int, range]], line: int, end_line: int) -> list[range]:
    """Where a statement of several lines comes back to its first, as a call does after its arguments."""
    found = []
    entered = False
    for number, offsets in runs:
        if number == line:
            if entered and end_line > line:
                found.append(offsets)
            entered = True
        elif not line < number <= end_line:
            entered = False
    return found


def _function_names(spec: BreakpointSpec) -> tuple[str, ...]:
    if "function" in spec:
        return (spec["function"].rpartition(".")[2],)
    return ("forward", "training_step") if "step" in spec else ("forward",) if "module" in spec else ()


def _begins_in(spec: BreakpointSpec, code: CodeType, module_globals: dict[str, Any]) -> bool:
    if "function" not in spec:
        return code.co_name in _function_names(spec)
    name = spec["function"]
    # The user's own function wins over a library's of the same name.
    return functions.is_named(code, module_globals, name) and (
        is_user(code.co_filename) or not functions.find(name, only_the_users=True)
    )
