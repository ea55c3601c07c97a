"""Finds this host's relay. On a node that has none, the first agent starts it."""

from __future__ import annotations

import os
import socket
import time
from typing import TYPE_CHECKING, Mapping

from rankdbg.common.protocol.messages import (
    CONTAINER_VARIABLE,
    RAY_NODE_VARIABLE,
    RELAY_VARIABLE,
    SIGNS_OF_A_JOB,
    SPARE_KEEPER_SUFFIX,
    job_in,
)
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import to_stderr
from rankdbg.common.system.paths import Helper
from rankdbg.common.system.processes import helper, is_stopped, peer_of

if TYPE_CHECKING:
    from rankdbg.job.agent.spare_keeper import SpareKeeper

_CONNECT_SECONDS = 10
_LAST_WORDS_SECONDS = 2


class RelayConnector:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.aim_at(variables)
        self._container = os.environ.get(CONTAINER_VARIABLE, "")
        self._relay: Helper = "node.containers.inside" if self._container else "node.relay.node"
        if RAY_NODE_VARIABLE in os.environ and not self._container:
            self._relay = "node.ray.relay"
        self._address = ""  # of a relay that an agent has started
        self._relays_pid = 0
        self._spare_keeper: SpareKeeper | None = None

    def aim_at(self, variables: Mapping[str, str], is_quiet: bool = False) -> None:
        """A quiet one says nothing once the session has gone."""
        self._home, self._shared = job_in(variables)
        self._path, self._is_quiet = variables.get(RELAY_VARIABLE), is_quiet

    def connect(self) -> socket.socket | None:
        connection = self._find()
        self._relays_pid = 0 if connection is None else peer_of(connection)[0]
        return connection

    def is_relay_stopped(self) -> bool:
        """Then the job must not wait for it."""
        return is_stopped(self._relays_pid)

    def wait_until_heard(self) -> None:
        """Our exit may end the container, and its relay. That hears us out before it serves a new caller."""
        if self._container and self._address and (connection := _connect(self._address)):
            with connection, signal_errors.suppress(OSError):
                connection.settimeout(_LAST_WORDS_SECONDS)
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)

    def fetch_a_spare_keeper(self) -> None:
        """Only a job whose output passes through the relay has one."""
        path = f"{self._path}{SPARE_KEEPER_SUFFIX}"
        if self._path and os.path.exists(path):
            from rankdbg.job.agent.spare_keeper import SpareKeeper

            self._spare_keeper = self._spare_keeper or SpareKeeper()
            self._spare_keeper.fetch(path)

    def mind_the_output(self) -> None:
        if self._spare_keeper is not None:
            self._spare_keeper.start_if_needed()

    def _find(self) -> socket.socket | None:
        is_at_home = self._home in ("", socket.gethostname())
        if is_at_home and self._path and os.path.exists(self._path):
            return _connect(self._path)  # if nobody listens, the relay has died, and there is none to join
        if os.path.isdir(self._shared):
            return self._to_a_nodes_relay()
        if self._shared and not (is_at_home or self._is_quiet):
            to_stderr(
                f"{socket.gethostname()} runs without the debugger: it cannot see {self._shared}. "
                "Either the session has ended, or RANKDBG_SHARED_DIR must name a folder that all nodes share."
            )
            self._shared = ""
            keep_agents_out_of_children()  # they need not say it again
        return None

    def _to_a_nodes_relay(self) -> socket.socket | None:
        # One for each step, since Slurm kills all of a step at its end. Whoever binds the name starts it.
        step = ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        owner = self._container or f"{os.path.basename(self._shared)}-{step}"
        name = self._address = f"\0rankdbg-{os.getuid()}-{owner}"
        deadline = time.monotonic() + _CONNECT_SECONDS
        while (connection := _connect(name)) is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(name)
                except OSError:
                    time.sleep(0.02)
                else:
                    self._start_relay(listener)
        return connection

    def _start_relay(self, listener: socket.socket) -> None:
        import subprocess

        subprocess.run(  # returns once it listens, in the background
            helper(self._relay, listener.fileno(), self._shared),
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            cwd="/",
            check=True,
        )


def keep_agents_out_of_children() -> None:
    for name in SIGNS_OF_A_JOB:
        os.environ.pop(name, None)


def _connect(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    with signal_errors.suppress(OSError):
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect(address)
        connection.settimeout(None)
        # Anybody can take a name that is not a file's.
        if not address.startswith("\0") or peer_of(connection)[1] == os.geteuid():
            return connection
    connection.close()
    return None
