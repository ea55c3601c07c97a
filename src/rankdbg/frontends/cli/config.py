"""`rankdbg config`: from a command to the editor's entries."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rankdbg.api.spec import target_of
from rankdbg.common.domain.ranksets import check_rank
from rankdbg.common.system.files import CannotWriteError
from rankdbg.dryrun import scripts
from rankdbg.dryrun.discover import require_runnable
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.cli.options import RunOptions
from rankdbg.frontends.ide import plan as plans
from rankdbg.frontends.ide import pycharm, vscode
from rankdbg.frontends.ide.plan import Plan, WholeCommand
from rankdbg.frontends.prompt.screen import Screen


def plan_for(command: list[str], options: RunOptions, plain: bool) -> Plan:
    if not (target_of(options).is_remote or options.cwd or options.modules or options.conda):
        require_runnable(command)
    elif plain:
        raise UsageError("A flat entry runs here, in the editor's environment.", "Leave out --plain.")
    job = WholeCommand(command, options.words())
    plan = plans.flattened(job) if plain else plans.as_it_is(job)
    script = scripts.named_in(command)
    if script is not None and plan.needs_rankdbg and (flaw := scripts.flaw_of(script)):
        plan.notes.append(flaw)
    plan.notes += plans.secret_warnings(plan)
    return plan


def solo_plan(command: list[str], options: RunOptions, rank: int, size: int) -> Plan:
    require_runnable(command)
    check_rank(rank, size)
    if options.words():
        raise UsageError(f"A solo entry does not go through `run`, so it cannot have {options.words()[0]}.")
    plan = plans.solo(command, rank, size)
    plan.notes += plans.secret_warnings(plan)
    return plan


@contextlib.contextmanager
def _offering_to_print() -> Iterator[None]:
    try:
        yield
    except CannotWriteError as error:
        raise RankdbgError(str(error), "With --print, the entries are shown instead.") from None


@_offering_to_print()
def for_vscode(plan: Plan, options: RunOptions, prints: bool, replace: bool) -> None:
    entries = vscode.entries_for(plan, options.listen)
    if prints:
        print(vscode.as_strict_json(entries))
        _say(plan.notes)
    else:
        _say(
            [
                *vscode.save(entries, replace),
                *plan.notes,
                "Choose the entry under Run and Debug, and press F5.",
            ]
        )


@_offering_to_print()
def for_pycharm(plan: Plan, options: RunOptions, prints: bool, replace: bool) -> None:
    configurations = pycharm.configurations_for(plan, options.listen)
    if prints:
        print(pycharm.as_xml(*configurations), end="")
        _say(plan.notes)
        return
    _say([*(pycharm.save(each, replace) for each in configurations), *plan.notes])
    if plan.needs_rankdbg and options.pycharm is None:
        _say(["Run the job's entry (do not debug it), then debug the attach entry."])


def _say(sentences: list[str]) -> None:
    screen = Screen()
    for sentence in sentences:
        screen.note(sentence)
