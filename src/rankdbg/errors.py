"""Errors that users are meant to read: each names a cause and, where there is one, a fix."""

from __future__ import annotations


class RankdbgError(Exception):
    """Something rankdbg could not do."""

    exit_status = 125

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause = cause
        self.fix = fix


class UsageError(RankdbgError):
    """The user asked for something that cannot be meant."""

    exit_status = 2
