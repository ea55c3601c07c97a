"""For a `run` whose session is elsewhere: that of a ticket, or one that it runs inside."""

from __future__ import annotations

import os
import socket
import time

from rankdbg.api.spec import LaunchSpec, target_of, variables_of
from rankdbg.common.protocol.messages import RELAY_VARIABLE, job_in
from rankdbg.common.system.processes import helper
from rankdbg.hub.launch import local
from rankdbg.hub.launch.target import Stdio

_TICKET_SECONDS = 15


def relay_to_join(spec: LaunchSpec, ticket: str) -> list[str]:
    """The command of a relay that adds this node's ranks to the job of `ticket`."""
    ticket, deadline = os.path.abspath(ticket), time.monotonic() + _TICKET_SECONDS
    while (
        not os.path.exists(ticket) and os.path.isdir(os.path.dirname(ticket)) and time.monotonic() < deadline
    ):
        time.sleep(0.1)  # the nodes are often started all at once
    return helper("node.relay.join", ticket, *spec.command)


def environment_for(spec: LaunchSpec) -> dict[str, str]:
    environment = {**local.prepared_environment(target_of(spec), Stdio()), **variables_of(spec)}
    return {name: value for name, value in environment.items() if value is not None}


def is_inside_a_session() -> bool:
    """The variables alone do not tell, since a batch job or a tmux server may outlive the session."""
    home, shared = job_in(os.environ)
    if home != socket.gethostname():
        return os.path.isdir(shared)
    with socket.socket(socket.AF_UNIX) as relay:
        return relay.connect_ex(os.environ.get(RELAY_VARIABLE, "")) == 0
