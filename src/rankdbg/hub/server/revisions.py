"""The text of the user's files as the job has loaded them, and as each `reload` has brought them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rankdbg.common.protocol.edits import Edit
from rankdbg.common.system.faults import Faults
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError
from rankdbg.hub.core.model import Process

_MAX_FILES = 2000

Copies = tuple[str, str | None]  # the job's text of a file, and the user's if that is another file


@dataclass
class _History:
    texts: list[str]  # by revision. The first is empty if it is unknown
    copies: Copies  # as they were at the latest
    loader: Process | None


class Revisions:
    def __init__(self, read: Callable[[str], Awaitable[Copies]], faults: Faults) -> None:
        self._read = read
        self._files: dict[str, _History | None] = {}
        self._tasks = BackgroundTasks("Reading the job's files", faults)

    def on_loaded(self, files: list[str], edited: list[str], loader: Process | None) -> None:
        """A file is read again once its loader has ended, as at a restart."""
        for file in files:
            known = self._files.get(file)
            is_outdated = known is not None and not (known.loader and known.loader.alive)
            if is_outdated or (file not in self._files and len(self._files) < _MAX_FILES):
                self._files[file] = _History([""], ("", None), loader) if file in edited else None
                if file not in edited:
                    self._tasks.start(self._keep(file, loader))

    async def _keep(self, file: str, loader: Process | None) -> None:
        with contextlib.suppress(RankdbgError):
            copies = await self._read(file)
            self._files[file] = _History([copies[0]], copies, loader)

    def text_of(self, file: str, revision: int | None = None) -> str | None:
        if (known := self._files.get(file)) is None:
            return None
        return known.texts[-1 if revision is None else min(max(revision, 0), len(known.texts) - 1)]

    def sent_text_of(self, file: str) -> str | None:
        """If the job runs the user's copy, and not its own."""
        known = self._files.get(file)
        return known.texts[-1] if known and known.texts[-1] != known.copies[0] else None

    async def saved_text_of(self, file: str) -> str | None:
        """That of the copy which was edited since. The user's comes first."""
        if (known := self._files.get(file)) is None:
            return None
        jobs, users = await self._read(file)
        if users is not None and users != known.copies[1]:
            return users
        return known.texts[-1] if jobs == known.copies[0] else jobs

    async def edits(self) -> list[Edit]:
        async def edit_of(file: str, known: _History) -> Edit | None:
            with contextlib.suppress(RankdbgError):  # it may have been deleted
                if (text := await self.saved_text_of(file)) not in (None, known.texts[-1]):
                    return {
                        "file": file,
                        "before": known.texts[-1],
                        "after": text or "",
                        "revision": len(known.texts),
                    }
            return None

        await self._tasks.finish()
        found = await asyncio.gather(*(edit_of(file, known) for file, known in self._files.items() if known))
        return list(filter(None, found))

    async def accept(self, edit: Edit) -> None:
        if (known := self._files.get(edit["file"])) is not None:
            known.texts.append(edit["after"])
            jobs, users = known.copies
            with contextlib.suppress(RankdbgError):
                jobs, users = await self._read(edit["file"])
            if edit["after"] in (jobs, users):  # or it has been saved again meanwhile
                known.copies = jobs, users
