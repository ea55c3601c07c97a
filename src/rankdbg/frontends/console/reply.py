"""What a command answers, for people and for `--json`."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from rankdbg.api.results import group_of
from rankdbg.common.domain import libraries
from rankdbg.common.domain.members import OfRankThread
from rankdbg.errors import RankdbgError

Json = dict[str, object]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass
class CommandReply:
    shown: list[RenderableType] = field(default_factory=list)
    groups: list[Json] = field(default_factory=list)
    ok: bool = True
    extra: Json = field(default_factory=dict)
    error: RankdbgError | None = None  # why the command as a whole failed

    @classmethod
    def saying(cls, message: str, **extra: object) -> CommandReply:
        return cls([text(message)], extra={"message": message, **extra})

    @classmethod
    def failure(cls, error: RankdbgError) -> CommandReply:
        return cls([text(str(error), "red")], ok=False, error=error)

    def as_json(self, command: str) -> Json:
        failure = {"error": str(self.error), "code": self.error.code} if self.error else {}
        return {"command": command, "ok": self.ok, "groups": self.groups, **self.extra, **failure}


class Hint(Text):
    """Advice that names a command. It holds no value of the job's, so a front end may respell it."""


def text(content: str, style: str = "") -> Text:
    """The job's text is never markup, and cannot drive the terminal."""
    return Text(printable(content), style)


def printable(content: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], content)


def labelled(label: str, content: Text) -> Text:
    """Later lines of `content` start under its first."""
    return text(label, "bold") + Text("\n" + " " * len(label)).join(content.split(allow_blank=True))


def table_with(*heads: Column | str) -> Table:
    return Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def plain(items: Iterable[RenderableType]) -> str:
    """Without colours, for an editor."""
    buffer = io.StringIO()
    console = Console(file=buffer, color_system=None, highlight=False, soft_wrap=True, width=120)
    for item in items:
        console.print(item)
    return buffer.getvalue().rstrip("\n")


def group_json(rows: Sequence[OfRankThread], **fields: object) -> Json:
    group = group_of(rows, "")
    return {"ranks": list(group.ranks), **({"within": group.within} if group.within else {}), **fields}


def short_path(file: str) -> str:
    if inside := libraries.path_in_packages(file):
        return inside
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file
