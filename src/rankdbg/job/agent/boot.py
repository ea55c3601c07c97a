"""The agent's first moments, before the job's first line."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from types import FrameType

from rankdbg.common.domain import launchers
from rankdbg.common.system.faults import guard
from rankdbg.job.agent import children, identity
from rankdbg.job.agent.agent import Agent
from rankdbg.job.agent.endings import Endings
from rankdbg.job.agent.host import Host
from rankdbg.job.agent.relay_connector import keep_agents_out_of_children
from rankdbg.job.agent.stop_points import StopPoints
from rankdbg.job.engine import native_threads
from rankdbg.job.runtime.imports import before_import, when_imported

# Each module of `job.integrations`, with the package whose import brings it in. Or None, for always.
INTEGRATIONS = {
    "torch.hooks": "torch",
    "ndarrays": "numpy",
    "configs": "omegaconf",
    "jax.hooks": "jax",
    "mpi": "mpi4py",
    "ray.hooks": "ray",
    "pickled_code": "cloudpickle",
    "submitit": "submitit",
    "hydra": "hydra",
    "notebooks": "ipykernel",
    "kernel_managers": "jupyter_client",
    "timers": None,
}
_DEBUGGERS = ("old_debuggers", "pycharm")  # these integrations come with our `breakpoint()`

current: Agent | None = None  # for `doctor`, and for a second `attach --pid`


def start() -> None:
    if os.path.basename(identity.program()) == "rankdbg" and sys.argv[1:2] not in (["solo"], ["replay"]):
        return  # our own command, typed in a shell that the job opened
    if identity.is_daemon():
        keep_agents_out_of_children()
        return
    if identity.is_launcher():
        agent = _new_agent()
        os.register_at_fork(after_in_child=agent.state.channel.close)
        agent.join(identity.hello(launcher=True))
        when_imported("torch", "Reading a launcher", lambda _: agent.state.channel.let_the_relay_read_us())
        return
    agent = install()
    if launchers.is_supervisor(identity.program()):
        agent.join(identity.hello(launcher=True))
    elif not (identity.is_started_by_multiprocessing() or identity.is_on_standby()):
        agent.join(identity.hello(), _is_in_main_module)
        agent.record_if_wanted(identity.how_it_started, {})


def install(is_late: bool = False) -> Agent:
    agent = _new_agent()
    agent.state.is_late = is_late
    endings = Endings(agent)
    endings.install()
    stop_points = StopPoints(agent)
    children.install(agent, stop_points)
    native_threads.install(agent.adopt_this_thread, lambda: agent.state.has_client)
    host = Host(agent, stop_points, endings)
    for name, package in INTEGRATIONS.items():
        _integrate(host, name, package)
    if not is_late and launchers.is_supervisor(identity.program()):
        # A kernel keeps its own `breakpoint()` and its debugpy. Only the ranks that it forks get ours.
        children.in_forks(lambda: _stand_in_for_debuggers(host, stop_points))
    else:
        _stand_in_for_debuggers(host, stop_points)
    return agent


def _new_agent() -> Agent:
    global current
    current = Agent()
    atexit.register(current.prepare_for_exit)
    return current


def _stand_in_for_debuggers(host: Host, stop_points: StopPoints) -> None:
    stop_points.install()
    for name in _DEBUGGERS:
        _integrate(host, name, None)


def _integrate(host: Host, name: str, package: str | None) -> None:
    def install() -> None:
        importlib.import_module(f"rankdbg.job.integrations.{name}").install(host)

    feature = f"Support for {package or name}"
    if package is not None:
        before_import(package, feature, install)
    else:
        with guard(feature):
            install()


def _is_in_main_module(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "__main__"
