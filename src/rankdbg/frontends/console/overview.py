"""Where every rank is, and which of them the user is talking to."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from rich.text import Text

from rankdbg.analysis import stacktree
from rankdbg.api.client import Answer
from rankdbg.api.results import JobStatus, ThreadStatus
from rankdbg.common.domain import ranksets, slurm_ids, stack_views
from rankdbg.common.domain.members import merged, who
from rankdbg.common.protocol.messages import Frame
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.console import expressions, frames
from rankdbg.frontends.console.context import Context, PromptCommand, number_in
from rankdbg.frontends.console.listing import describe_place, excerpt, location_of
from rankdbg.frontends.console.reply import CommandReply, Hint, Json, group_json, text
from rankdbg.frontends.console.trees import draw_tree

_MOST_TASKS = 16
_STATE_STYLES = {"stopped": "green", "waiting": "yellow", "running": "blue", "exited": "dim", "lost": "red"}


def summarize(threads: Sequence[ThreadStatus], group: Sequence[str] | None = None) -> CommandReply:
    """One line for each set of ranks that are in the same state at the same place."""
    reply = CommandReply()
    groups = merged(threads, lambda thread: (thread.state, thread.place, thread.detail))
    width = max((len(who(each)) for each in groups), default=0)
    in_group = set(group or ())
    for each in groups:
        first = each[0]
        reply.groups.append(_state_json(each))
        is_group = any(thread.id in in_group for thread in each)
        mark = "" if group is None or len(groups) == 1 else "* " if is_group else "  "
        line = Text.assemble(text(mark + who(each).ljust(width), "bold"), " ", _state_of(first))
        if first.place is not None:
            line += Text.assemble(" at ", describe_place(first.place))
        if first.breakpoints:
            line.append(f" (breakpoint {first.breakpoints[0]})", "dim")
        if first.state == "stopped" and first.detail:
            line += text(f"\n{' ' * len(mark)}  {first.detail}", "red")
        reply.shown.append(line)
    if group is None:  # these are only some of the ranks
        return reply
    if worlds := _ranks_by("world", threads):
        reply.shown.append(describe_worlds(worlds))
        reply.extra["worlds"] = worlds
    if tasks := _ranks_by("task", threads):
        reply.shown.append(describe_tasks(tasks))
        reply.extra["tasks"] = tasks
    return reply


def _ranks_by(field: str, threads: Sequence[ThreadStatus]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for name, rank in dict.fromkeys((getattr(thread, field), thread.rank) for thread in threads):
        if name:
            ranks.setdefault(name, []).append(rank)
    return ranks


def describe_worlds(worlds: Mapping[str, Collection[int]]) -> Text:
    return text(f"Worlds: {_with_their_ranks(worlds)}.", "dim")


def describe_tasks(tasks: Mapping[str, Collection[int]]) -> Text:
    """Which ranks each task of a Slurm array has."""
    return text(f"Slurm job {_with_their_ranks(tasks)}.", "dim")


def _with_their_ranks(names: Mapping[str, Collection[int]]) -> str:
    parts = [f"{name} has {ranksets.describe(ranks)}" for name, ranks in names.items()]
    more = [f"and {len(parts) - _MOST_TASKS} more"] if len(parts) > _MOST_TASKS else []
    return "; ".join([*parts[:_MOST_TASKS], *more])


def _state_of(thread: ThreadStatus) -> Text:
    state = thread.state
    if thread.reason == "exception":
        return Text("failed" if thread.fatal else "raised", "red")
    return text(thread.detail if state == "waiting" else state, _STATE_STYLES[state])


def _state_json(threads: list[ThreadStatus]) -> Json:
    first = threads[0]
    place = (
        {key: each for key, each in asdict(first.place).items() if each is not None} if first.place else {}
    )
    said = {key: value for key, value in (("reason", first.reason), ("detail", first.detail)) if value}
    return group_json(threads, state=first.state, **place, **said)


async def show_stop(context: Context, status: JobStatus) -> CommandReply:
    reply = summarize(status.threads, status.group)
    with contextlib.suppress(RankdbgError):  # the job may end at any moment
        place = status.focused.place if status.focused else None
        if context.client.is_stopped:
            deeper = await _deeper_frame(context, status)
            if deeper is not None:
                reply.shown += (await frames.go_to(context, deeper)).shown
            else:
                reply.shown += await excerpt(context, place or location_of(await context.frame()))
            reply.shown += await expressions.show_displays(context)
    return reply


async def _deeper_frame(context: Context, status: JobStatus) -> Frame | None:
    """After a crash inside a library's model, that is where a person wants to be."""
    if context.is_a_script or status.focused is None or status.focused.reason not in ("exception", "finding"):
        return None
    frame = stack_views.bottom(await context.client.focused_stack())
    return frame if frame.get("level", 0) != 0 else None


def _placed(threads: Sequence[ThreadStatus], stacks: list[Answer[list[Frame]]]) -> list[ThreadStatus]:
    """With a place also for those that are running: their innermost line of the user's."""
    tops = {
        answer.thread: next((frame for frame in answer.result if not frame["library"]), answer.result[0])
        for answer in stacks
        if answer.result
    }
    return [
        replace(each, place=location_of(tops[each.id])) if each.place is None and each.id in tops else each
        for each in threads
    ]


async def _status(context: Context, argument: str) -> CommandReply:
    """Show what each rank is doing. A star marks the group."""
    status = await context.client.status()
    answers = await context.client.stacks([each for each in status.threads if each.place is None], False)
    reply = summarize(_placed(status.threads, answers), status.group)
    if status.narrowed is not None:
        reply.shown.append(
            Hint(f"The group is narrowed to {status.narrowed}; `ranks all` undoes that.", "dim")
        )
    return reply if reply.shown else CommandReply.saying("No rank is running.")


async def _where(context: Context, argument: str) -> CommandReply:
    """Show the stacks of all ranks as one tree. `all` adds libraries, and `native` adds C and C++ too."""
    if argument not in ("", "all", "native"):
        raise UsageError(f"`where` cannot use {argument!r}.", "Use `where`, `where all` or `where native`.")
    status = await context.client.status()
    if argument == "native":
        answers = await context.client.native_stacks(status.threads)
    else:
        answers = await context.client.stacks(status.threads, libraries=argument == "all", named=True)
    threads = _placed(status.threads, answers)
    found = {answer.thread: answer.error or answer.result for answer in answers}
    stacks = {answer.thread: answer.result for answer in answers if answer.result}

    reply = CommandReply()
    for group in merged(threads, lambda each: (each.state, each.detail, str(found.get(each.id)))):
        stack = stacks.get(group[0].id, [])
        plain = list(map(stack_views.plain, stack)) if argument == "all" else stack_views.by_default(stack)
        reply.groups.append({**_state_json(group), "stack": stack if argument == "native" else plain})
    fold = list if argument or context.shows_libraries else stack_views.folded
    root = stacktree.merge((thread, fold(stacks[thread.id])) for thread in threads if thread.id in stacks)
    selected = None
    with contextlib.suppress(RankdbgError):
        selected = await context.frame() if status.focus in stacks else None

    def is_selected(node: stacktree.StackNode[ThreadStatus]) -> bool:
        return node.frame == selected and any(each.id == status.focus for each in node.members)

    reply.shown += draw_tree(root, who, _states, is_selected)
    for group in merged([each for each in threads if each.id not in stacks], lambda each: each.state):
        reply.shown.append(text(f"{who(group)}: {found.get(group[0].id) or group[0].state}", "dim"))
    return reply


def _states(ends: list[ThreadStatus], are_all: bool) -> Iterator[Text]:
    for group in merged(ends, lambda each: (each.state, each.detail)):
        yield text("" if are_all and len(group) == len(ends) else f"{who(group)} ", "bold") + _state_of(
            group[0]
        )


async def _rank(context: Context, argument: str) -> CommandReply:
    """Focus on a rank; the group becomes the ranks at its line. Also `rank 1 worker 0`, `rank 1 main`."""
    if argument:
        number, _, within = argument.partition(" ")
        rank = number_in(number, "Use `rank 2`. For a variable named rank, type !rank")
        await context.client.focus_on_rank(rank, within.strip().lstrip("/").strip())
        context.look_at_top()
    return await _show_group(context)


async def _ranks(context: Context, argument: str) -> CommandReply:
    """Narrow the group to a set such as `0,2-3`, a named world or an array's task. `ranks all` undoes it."""
    if slurm_ids.is_in_an_array(argument):
        await context.client.narrow_to_tasks(argument)
    elif ranks := _ranks_of_the_world(argument, (await context.client.status()).threads):
        await context.client.narrow(ranksets.spell(ranks))
    elif argument:
        try:
            ranksets.parse_or_all(argument)
        except ValueError as error:
            raise UsageError(str(error), "Write it as 0,2-3 or all.") from None
        await context.client.narrow(argument)
    return await _show_group(context)


def _ranks_of_the_world(typed: str, threads: Sequence[ThreadStatus]) -> list[int]:
    """A job of a sweep also goes by its number alone."""
    worlds = _ranks_by("world", threads)
    numbered = {name.partition(" ")[0]: ranks for name, ranks in worlds.items() if name.startswith("#")}
    return {**numbered, **worlds}.get(typed, [])


async def _show_group(context: Context) -> CommandReply:
    reply = summarize(await context.client.group())
    with contextlib.suppress(RankdbgError):
        reply.shown += await excerpt(context, location_of(await context.frame()))
    return reply


COMMANDS = [
    PromptCommand(("status",), "", _status),
    PromptCommand(("where", "w", "bt"), "[all | native]", _where),
    PromptCommand(("rank",), "N", _rank),
    PromptCommand(("ranks",), "SET", _ranks),
]
