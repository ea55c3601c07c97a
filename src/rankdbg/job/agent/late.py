"""Joins a session from a process that has run without one, for `attach --pid`."""

from __future__ import annotations

import os
import sys
import time
from threading import get_ident

from rankdbg.common.domain.claims import claim_in, rendezvous_of
from rankdbg.common.protocol.messages import Claim
from rankdbg.common.system import processes
from rankdbg.job.agent import boot, identity
from rankdbg.job.runtime import threads

_SECONDS_FOR_AN_IMPORT = 45


def start(variables: dict[str, str], is_alone: bool) -> None:
    """A process that is no rank gets no agent."""
    _wait_for_the_import_of_torch()
    declared = _claim_of_torch()
    if _is_a_worker() or not (declared or claim_in(os.environ) or is_alone):
        return
    if boot.current is not None and boot.current.state.channel.is_open:
        raise RuntimeError("it is in a session already. `rankdbg attach`, with no --pid, joins that.")
    threads.exempt.add(get_ident())
    try:
        agent = boot.current or boot.install(is_late=True)
        agent.state.started_at = processes.started_at()
        agent.start_over(variables)
        agent.join(identity.hello(claim=declared))
        if declared is not None:
            agent.declare_rank(declared["rank"], declared["size"], rendezvous_of(None, None, os.environ))
    finally:
        threads.exempt.discard(get_ident())
    if agent.state.settings is None:
        raise RuntimeError("it cannot reach the session.")


def _wait_for_the_import_of_torch() -> None:
    """Our hooks would find it half built."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_IMPORT
    while any(
        name.startswith("torch")
        and getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False)
        for name, module in list(sys.modules.items())
    ):
        if time.monotonic() > deadline:
            raise RuntimeError("it is still importing torch.")
        time.sleep(0.1)


def _claim_of_torch() -> Claim | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    claim: Claim = {"rank": dist.get_rank(), "size": dist.get_world_size()}
    return {**(claim_in(os.environ) or claim), **claim}


def _is_a_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
