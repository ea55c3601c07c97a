"""What the first relay does for a hub on another host, which may lose its link, return, or be replaced."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import tempfile
import time
from typing import Awaitable, Callable

from rankdbg import __version__
from rankdbg.common.formats.redaction import without_secrets
from rankdbg.common.protocol.agent import UserNote
from rankdbg.common.protocol.framing import encode
from rankdbg.common.protocol.messages import AGENTS_SOCKET
from rankdbg.common.protocol.relay import Finished, Reconnect, RelayDescription, SessionFacts
from rankdbg.common.system.processes import helper
from rankdbg.node.directory import history
from rankdbg.node.relay.listing import RELAY_FOLDER_PREFIX


class RemoteHub:
    def __init__(self, spool_folder: str, job_id: str) -> None:
        self.folder = tempfile.mkdtemp(prefix=RELAY_FOLDER_PREFIX)
        self.log = os.path.join(spool_folder, f"{job_id}.log")  # the output that it misses
        self.grace = 0.0
        self.session: SessionFacts | None = None
        self._end_file = os.path.join(spool_folder, f"{job_id}.end")  # how the job has ended, for its return
        self._started = time.time()
        self._holding: asyncio.Future[None] | None = None
        self._let_go_at: float | None = None
        self._was_heard = False

    def reconnect(self) -> Reconnect:
        bridge = helper(
            "node.relay.bridge", os.path.join(self.folder, AGENTS_SOCKET), "uplink", self._end_file
        )
        return {"type": "reconnect", "command": bridge, "log": self.log}

    def describe(self, has_hub: bool) -> RelayDescription | None:
        return self.session and {
            "version": __version__,
            "session": self.session,
            "reconnect": self.reconnect(),
            "has_hub": has_hub,
            "is_holding": self._holding is not None,
        }

    def hold_until_the_grace_ends(self, let_go: Callable[[], Awaitable[None]]) -> None:
        async def wait() -> None:
            await asyncio.sleep(self.grace)
            self._holding, self._let_go_at = None, time.time()
            await let_go()

        self._holding = asyncio.ensure_future(wait())

    def on_back(self) -> list[UserNote]:
        if self._holding is not None:
            self._holding.cancel()
        news, self._holding, self._let_go_at = self._news(), None, None
        return news

    def save_the_end(self, finished: Finished) -> None:
        """Also if the hub seems to be there, since a cut takes a while to notice."""
        with contextlib.suppress(OSError), open(self._end_file, "wb") as file:
            file.write(b"".join(map(encode, [*self._news(), finished])))

    def keep_a_record_if_unheard(self, status: int) -> None:
        if self.session is not None and not self._was_heard:
            history.save(self._record(self.session, status))

    def on_heard(self) -> None:
        self._was_heard = True
        with contextlib.suppress(OSError):
            os.unlink(self._end_file)

    def _news(self) -> list[UserNote]:
        if self._let_go_at is None:
            return []
        text = (
            f"The link was lost for over {self.grace:g} s (--link-grace), so the job was let go at "
            f"{time.strftime('%H:%M:%S %Z', time.localtime(self._let_go_at))}, and ran past any breakpoint."
        )
        return [{"type": "note", "text": text}]

    def _record(self, session: SessionFacts, status: int) -> history.JobRecord:
        job = session["job"]
        return {
            "id": job["id"],
            "name": job.get("name", ""),
            "command": shlex.join(without_secrets(shlex.split(job["command"]))),
            "host": os.uname().nodename,
            "place": [],
            "slurm": dict.fromkeys(job["slurm"], ""),
            "output": self.log,
            "report": "",
            "started": self._started,
            "ended": time.time(),
            "status": status,
            "notes": [f"Its session on {session['host']} was gone by then, so nobody looked for a cause."],
        }
