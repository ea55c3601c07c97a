"""Sets up this package's hooks as the job imports the parts of Ray that they belong in."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from rankdbg.common.system.faults import guard
from rankdbg.job.agent import identity
from rankdbg.job.agent.host import Host
from rankdbg.job.integrations import pickled_code
from rankdbg.job.integrations.ray import cluster, timeouts, train
from rankdbg.job.integrations.ray.workers import Worker
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.frames import walk
from rankdbg.job.runtime.imports import Callback, when_imported
from rankdbg.job.runtime.patching import Function, wrap

_CORE = "ray._private.worker"
_CLIENT = "ray.util.client"
_DRIVER = "driver"
_FINDING_THE_DRIVER = "Following Ray's driver"


def install(host: Host) -> None:
    pickled_code.follow("ray.cloudpickle.cloudpickle")
    cluster.install(host)
    hooks: list[tuple[str, str, Callback]] = [
        (_CORE, "Finding a segfault's line under Ray", _keep_our_faulthandler),
        (_CORE, "Lifting the timeouts of ray.get and ray.wait", timeouts.install),
        ("ray.util.queue", "Lifting the timeouts of Ray's queues", timeouts.install_for_queues),
        ("ray.util.rpdb", "Stopping at Ray's set_trace", partial(_take_set_trace, host)),
    ]
    if identity.is_on_standby():
        worker = Worker(host)
        hooks += [("ray._private.function_manager", "Following Ray's actors and tasks", worker.install)]
        hooks += train.hooks(host, worker)
    elif os.path.basename(identity.program()) == "ray":
        host.become_launcher()
    else:
        hooks += [(_CORE, _FINDING_THE_DRIVER, partial(_notice_the_driver, host))]
        hooks += [(_CLIENT, _FINDING_THE_DRIVER, lambda client: _notice_the_driver(host, client.RayAPIStub))]
    for module, feature, hook in hooks:
        when_imported(module, feature, hook)


def _notice_the_driver(host: Host, core: object) -> None:
    told: list[bool] = []  # once it has connected: whether it is listed

    def connect(original: Function, *args: Any, **kwargs: Any) -> Any:
        with guard(_FINDING_THE_DRIVER):
            told[:] = [True]
            host.become_helper(_DRIVER, is_listed=True)
        return original(*args, **kwargs)

    def look() -> None:
        if told and (is_listed := not _waits_for_a_trainer()) != told[0]:
            told[0] = is_listed
            host.become_helper(_DRIVER, is_listed)

    wrap(core, "connect", connect)
    host.on_tick(_FINDING_THE_DRIVER, look)


def _waits_for_a_trainer() -> bool:
    codes = (frame.f_code for frame in walk(threads.copy_of_top_frame(threads.rank_ident())))
    return any(code.co_name == "fit" and "/ray/train/" in code.co_filename for code in codes)


def _keep_our_faulthandler(core: Any) -> None:
    """Ray would point it at a log of its own, unless it is enabled already."""
    core.faulthandler = SimpleNamespace(**{**vars(core.faulthandler), "is_enabled": lambda: True})


def _take_set_trace(host: Host, rpdb: ModuleType) -> None:
    """Ray's would wait for its own debugger."""
    wrap(rpdb, "set_trace", lambda *args, **kwargs: host.breakpoint_functions[0]())
