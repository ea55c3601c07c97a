"""The job's source files, and what the user calls them."""

from __future__ import annotations

import os

from rankdbg.core.paths import Roots
from rankdbg.hub import sources
from rankdbg.wire.messages import BreakpointSpec


class Files:
    """For a job that sees the same files as we do. A root is then about an editor on another machine."""

    def __init__(self, roots: Roots) -> None:
        self.roots = roots

    async def read(self, file: str) -> str:
        return sources.read(file)

    async def jobs_path(self, path: str) -> str:
        return os.path.realpath(self.roots.to_job(path) or path)

    async def users_path(self, file: str) -> str | None:
        """None if the user has no copy."""
        return self.roots.to_user(file) or file

    async def complete(self, wanted: BreakpointSpec) -> BreakpointSpec:
        """Raises UsageError for a breakpoint that could never be hit."""
        return sources.check(wanted, await self.read(wanted["file"]) if "file" in wanted else "")
