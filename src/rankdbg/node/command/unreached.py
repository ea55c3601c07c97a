"""Says at once if the job starts a container in a way that the agent cannot follow, and what to type."""

from __future__ import annotations

import asyncio
import os
from typing import Awaitable, Callable, Mapping, Sequence

from rankdbg.common.domain.containers import APPTAINERS, TOOLS, Call, call_of
from rankdbg.common.protocol.messages import RELAY_VARIABLE
from rankdbg.common.protocol.relay import MissedPython
from rankdbg.node.command import tree

_COMPOSE_ADVICE = (
    "To debug a service, keep it up with a command such as `sleep infinity`, and type "
    "`rankdbg run -- {tool} exec CONTAINER COMMAND`."
)


def advice_for(call: Call, words: Sequence[str]) -> str | None:
    """For a verb that starts a container's command, and that no shim can get into."""
    if call.verb == "compose" and {"up", "run", "exec", "start"}.intersection(words):
        return _COMPOSE_ADVICE.format(tool=call.tool)
    if call.verb == "start" and {"-a", "-ai", "-ia", "--attach"}.intersection(words):
        return (
            f"Nothing can be added to a container that exists. Use `{call.tool} run` or `{call.tool} exec`."
        )
    return None


def note_for(arguments: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """For a process of the job. A shim takes our variables away from the command that it becomes."""
    name = os.path.basename(arguments[0]) if arguments else ""
    if name == "docker-compose" and RELAY_VARIABLE in environment:
        return f"`{name}` runs without the debugger. {_COMPOSE_ADVICE.format(tool='docker')}"
    at = next((at for at, word in enumerate(arguments) if os.path.basename(word) in TOOLS), None)
    call = None if at is None else call_of(arguments[at], arguments[at + 1 :])
    if call is None or call.verb not in ("run", "exec"):
        return None
    typed = f"{call.tool} {call.verb}"
    if name in ("sudo", "doas"):
        return (
            f"`{name} {typed}` runs without the debugger, since {name} drops our variables. "
            f'Type `{name} "$(which rankdbg)" run -- {typed} ...` instead.'
        )
    if at == 0 and RELAY_VARIABLE in environment and call.tool not in APPTAINERS:
        return (
            f"`{typed}` runs without the debugger: the script calls it by its full path, or has put its "
            f"folder first on PATH. Call it as plain `{call.tool}`, with PATH as it was."
        )
    if at == 0 and RELAY_VARIABLE in environment:
        return (
            f"`{typed}` gets no help from the debugger: the script calls it by its full path, or loads it "
            "as a module. If no rank joins, load the module before `rankdbg run`, and call it as plain "
            f"`{call.tool}`."
        )
    return None


async def watch(command: Sequence[str], to_hub: Callable[[MissedPython], Awaitable[None]]) -> None:
    said: set[str | None] = {None}
    found = {note_for(command, {})}
    for delay in tree.ever_longer_delays():
        for text in found - said:
            await to_hub({"type": "missed", "text": str(text)})
        said |= found
        await asyncio.sleep(delay)
        suspects = (each.pid for each in tree.descendants() if each.name.startswith((*TOOLS, "sudo", "doas")))
        found = {note_for(tree.arguments_of(pid), tree.launch_details(pid)[1]) for pid in suspects}
