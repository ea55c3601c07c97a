"""Jobs that use mpi4py."""

from __future__ import annotations

import sys

from rankdbg.common.domain import mpi_calls
from rankdbg.common.protocol.messages import Wait
from rankdbg.job.agent.host import Host
from rankdbg.job.collectives import gate
from rankdbg.job.runtime.frames import real_path, user_place
from rankdbg.job.runtime.live_frames import AnyFrame

_MPI = "mpi4py.MPI"


def install(host: Host) -> None:
    host.expect_native_waits()
    host.add_wait_probe(MpiProbe())


class MpiProbe:
    def wait_at(self, frame: AnyFrame) -> Wait | None:
        if _MPI not in sys.modules:
            return None
        import linecache

        source = linecache.getline(real_path(frame.f_code.co_filename), frame.f_lineno or 0)
        return mpi_calls.wait_in(source, user_place(frame))

    def guard(self, source: str) -> None:
        """The text does not say which communicator is meant, so it counts as a call on all ranks."""
        name = mpi_calls.call_in(source) if _MPI in sys.modules else None
        if name is not None:
            gate.check_call(name, f"0-{sys.modules[_MPI].COMM_WORLD.Get_size() - 1}")
