"""The job's source files, and what the user calls them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
from collections.abc import Callable

from rankdbg.common.domain.roots import Roots
from rankdbg.common.protocol.messages import BreakpointSpec
from rankdbg.common.protocol.relay import UnmountedFile
from rankdbg.common.protocol.requests import ENTER_FOLDER, READ_FILE, REAL_PATHS, SEARCH_FILE
from rankdbg.common.system.faults import Faults
from rankdbg.common.system.tasks import BackgroundTasks
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub.core.cells import Cells
from rankdbg.hub.server import sources
from rankdbg.hub.server.revisions import Copies, Revisions
from rankdbg.hub.server.router import Router

_MAX_CONTAINERS_ASKED = 4
_CONTAINER_SECONDS = 2.0


class Files:
    """For a job that sees the same files as we do. A root is then about an editor on another machine."""

    def __init__(self, router: Router, warn: Callable[[str], None], faults: Faults) -> None:
        self.roots = Roots()
        self.cells = Cells()
        self.revisions = Revisions(self._copies_of, faults)
        self.checked_against: dict[tuple[str, int], str] = {}  # the text that each breakpoint's line is of
        self._router = router
        self._warn = warn
        self._unmounted: dict[str, str] = {}  # texts that containers have sent, and that outlast them
        self._copied: set[str] = set()  # those of them that stand for a file of the user's
        self._tasks = BackgroundTasks("Comparing a container's files", faults)
        self.cwd = ""
        self._place = "here"

    async def settle(
        self, cwd: str | None, maps: list[tuple[str, str]], mounts: list[tuple[str, str]]
    ) -> None:
        """Move the relay into the job's folder, and learn the real names of the mapped ones."""
        guesses = [Roots([*maps, *mounts]).to_job(os.getcwd()), *self._usual_folders()]
        folder = await self._router.ask_about_files(
            ENTER_FOLDER, [cwd] if cwd else list(filter(None, guesses))
        )
        if folder is None:
            raise UsageError(f"--cwd: there is no folder {cwd} {self._place}.")
        self.cwd = folder
        real = await self._router.ask_about_files(REAL_PATHS, [jobs for _, jobs in maps])
        for (users, jobs), found in zip(maps, real, strict=True):
            if found is None:
                raise UsageError(f"--map: there is no folder {jobs} {self._place}.")
            self.roots.add(users, found)
        for mount in mounts:
            self.roots.add(*mount)

    def _usual_folders(self) -> list[str]:
        return ["."]

    async def source(self, file: str) -> str:
        return self.revisions.sent_text_of(file) or await self._jobs_copy(file)

    async def running_source(self, file: str, revision: int | None) -> str:
        """The text that the job's code comes from, whatever has been saved since."""
        return self.cells.text_of(file) or self.revisions.text_of(file, revision) or await self.source(file)

    async def _copies_of(self, file: str) -> Copies:
        jobs = await self._jobs_copy(file)
        for path in self._users_paths_of(file):
            with contextlib.suppress(RankdbgError):
                return jobs, sources.read(path)
        return jobs, None

    def _users_paths_of(self, file: str) -> list[str]:
        return [file] if file in self._copied else []

    async def _jobs_copy(self, file: str) -> str:
        """A container's comes first, since its host may have another file by that name."""
        text = self.cells.text_of(file) or await self._source_in_a_container(file)
        return await self._source_on_the_host(file) if text is None else text

    async def _source_on_the_host(self, file: str) -> str:
        return sources.read(file)

    async def _source_in_a_container(self, file: str) -> str | None:
        """The first few have to do: those of a large job are alike."""
        for relay in list(self._router.containers)[:_MAX_CONTAINERS_ASKED]:
            with contextlib.suppress(asyncio.TimeoutError):
                asking = self._router.ask_about_files(READ_FILE, file, relay)
                if (data := await asyncio.wait_for(asking, _CONTAINER_SECONDS)) is not None:
                    return sources.decode(data.encode("latin-1"))
        return self._unmounted.get(file)

    def leave_to_the_container(self, wanted: BreakpointSpec, not_here: UsageError) -> BreakpointSpec:
        """For a breakpoint in a file that the host lacks, while the container has yet to start."""
        if not posixpath.isabs(wanted["file"]):
            fix = f"{not_here.fix} If only the container has it, give its absolute path there."
            raise UsageError(not_here.cause, fix, code="not-found")
        sources.check_conditions(wanted)
        self._warn(f"There is no {wanted['file']} outside the container, so its breakpoint is set unchecked.")
        return wanted

    def on_unmounted(self, sent: UnmountedFile) -> None:
        self._unmounted[sent["path"]] = sources.decode(sent["data"].encode("latin-1"))
        if sent["has_a_breakpoint"]:
            self._copied.add(sent["path"])
            self._tasks.start(self._compare_with_the_original(sent["path"], sent["file"]))

    async def _compare_with_the_original(self, path: str, file: str) -> None:
        with contextlib.suppress(RankdbgError):
            if (await self._source_on_the_host(path)).rstrip() != self._unmounted[path].rstrip():
                self._warn(
                    f"{path} differs from {file} in the container, which the job runs. Lines may not match. "
                    "Build the image again, or mount the folder."
                )

    async def jobs_path(self, path: str) -> str:
        return self.cells.find(path) or await self._path_on_the_host(path)

    async def _path_on_the_host(self, path: str) -> str:
        return os.path.realpath(os.path.join(self.cwd, self.roots.to_job(path) or path))

    async def users_path(self, file: str) -> str | None:
        """None if the user has no copy."""
        if self.cells.text_of(file) is not None:
            return None
        path = self.roots.to_user(file) or file
        if path == file and (text := await self._source_in_a_container(file)) is not None:
            with contextlib.suppress(RankdbgError):
                if sources.read(file) == text or file in self._copied:
                    return path
            return None
        return path

    async def complete(self, wanted: BreakpointSpec) -> BreakpointSpec:
        """Raises UsageError for a breakpoint that could never be hit."""
        if "file" not in wanted:
            return sources.check(wanted, "")
        text = await self.revisions.saved_text_of(wanted["file"]) or await self.source(wanted["file"])
        return self.check(wanted, text)

    def check(self, wanted: BreakpointSpec, text: str) -> BreakpointSpec:
        spec = sources.check(wanted, text)
        self.checked_against[spec["file"], spec["line"]] = text
        return spec


class RemoteFiles(Files):
    """For a job over ssh or in a container. Where no root says which files are the same, their names do."""

    def __init__(self, router: Router, where: str, warn: Callable[[str], None], faults: Faults) -> None:
        super().__init__(router, warn, faults)
        self._where = where
        self._place = f"on {where}"

    def _usual_folders(self) -> list[str]:
        return [os.getcwd(), "."]

    async def _source_on_the_host(self, file: str) -> str:
        data = await self._router.ask_about_files(READ_FILE, file)
        if data is None:
            raise UsageError(
                f"There is no file {file} ({self._where}).",
                "Say where your folder is there, with --map.",
                code="not-found",
            )
        return sources.decode(data.encode("latin-1"))

    async def _path_on_the_host(self, path: str) -> str:
        mapped, beside = self.roots.to_job(path), Roots([(os.getcwd(), self.cwd)]).to_job(path)
        found = await self._router.ask_about_files(REAL_PATHS, [mapped] if mapped else [beside or path, path])
        file = next(filter(None, found), None)
        if file is None and mapped is None:
            file = await self._router.ask_about_files(SEARCH_FILE, path)
            if file is not None:
                self._learn_from(path, file)
        if file is not None and await self._are_alike(path, file) is False:
            self._warn_of_difference(path, file)
        return file or mapped or path

    def _users_paths_of(self, file: str) -> list[str]:
        return list(filter(None, [self.roots.to_user(file), Roots([(os.getcwd(), self.cwd)]).to_user(file)]))

    async def users_path(self, file: str) -> str | None:
        for path in self._users_paths_of(file):
            if (alike := await self._are_alike(path, file)) is not None:
                if not alike:
                    self._warn_of_difference(path, file)
                return path
        return file if await self._are_alike(file, file) else None

    def _learn_from(self, path: str, file: str) -> None:
        if os.path.isabs(path):
            while os.path.basename(path) == posixpath.basename(file) != "":
                path, file = os.path.dirname(path), posixpath.dirname(file)
            if "/" not in (path, file):
                self.roots.add(path, file)

    async def _are_alike(self, path: str, file: str) -> bool | None:
        """None if one of them cannot be read."""
        try:
            return sources.read(path).rstrip() == (await self.source(file)).rstrip()
        except RankdbgError as error:
            if error.code == "host-lost":
                raise
            return None

    def _warn_of_difference(self, path: str, file: str) -> None:
        self._warn(f"{path} differs from {file} ({self._where}), which the job runs. Lines may not match.")
