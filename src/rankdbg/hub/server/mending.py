"""`reload` and `retry`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable

from rankdbg.analysis import retries
from rankdbg.common.client.calls import ReloadedGroup, Retried
from rankdbg.common.domain import line_moves, ranksets
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.edits import Edit, RetryPoint
from rankdbg.common.protocol.requests import R
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.hub.core.model import RefusedError, Role, Thread
from rankdbg.hub.core.session import Session
from rankdbg.hub.server.files import Files
from rankdbg.hub.server.requests import Requests, Response

_SECONDS_FOR_NEW_IMPORTS = 120
_ANSWER_SECONDS = 30


class Mending:
    def __init__(self, session: Session, files: Files, asker: Requests, note: Callable[[str], None]) -> None:
        self._session, self._files, self._asker, self._note = session, files, asker, note

    async def reload(self) -> list[ReloadedGroup]:
        """Nothing, if no file was edited."""
        self._session.check_stopped()
        if not (edits := await self._files.revisions.edits()):
            return []
        processes = self._session.table.processes.values()
        threads = [each.main for each in processes if each.alive and each.rank is not None]
        query = requests.PREPARE_RELOAD({"edits": edits})
        prepared = await self._asker.ask(threads, query, _SECONDS_FOR_NEW_IMPORTS)
        _raise_for(prepared, "Nothing was reloaded")
        self._session.check_stopped()
        committed = await self._asker.ask(threads, requests.COMMIT_RELOAD({}), _ANSWER_SECONDS)
        for edit in edits:
            await self._files.revisions.accept(edit)
            self._mark_the_stops(edit)
            self._move_breakpoints(edit)
        _raise_for(committed, "The others have the new code, but these may not")
        groups: dict[str, ReloadedGroup] = {}
        for each in sorted(prepared, key=lambda each: each.thread.order):
            if each.thread.process.role is not Role.WORKER:
                group = groups.setdefault(json.dumps(each.result), {"ranks": [], "files": each.result or []})
                group["ranks"].append(each.thread.process.rank or 0)
        return list(groups.values())

    async def retry(self, stops: bool) -> Retried:
        """On all ranks that are stopped in the same function as the one in focus."""
        self._session.check_stopped()
        selection = self._session.selection
        chosen = (each for each in selection.threads() if each.stop is not None)
        narrowed = selection.narrowed
        threads = [each for each in chosen if narrowed is None or each.process.rank in narrowed]
        answers = await self._asker.ask(threads, requests.RETRY_POINT({}), _ANSWER_SECONDS)
        points = {each.thread: each.result for each in answers if each.result}
        if not points:
            names = self._session.options.retry
            raise RefusedError(
                f"No rank is stopped in a call of {' or '.join(names)}."
                if names
                else "No call can be retried.",
                "" if names else "Start the job with `--retry FUNCTION`.",
            )
        function = points.get(selection.focus or next(iter(points)), next(iter(points.values())))["function"]
        points = {thread: each for thread, each in points.items() if each["function"] == function}
        self._check_pairing(points)
        armed = await self._asker.ask(list(points), requests.RETRY({"stops": stops}), _ANSWER_SECONDS)
        _raise_for(armed, "The call cannot be made again")
        self._session.resume()
        ranks = sorted({each.process.rank or 0 for each in points})
        self._note(message := retries.describe(ranks, list(points.values())))
        return {"ranks": ranks, "function": function, "message": message}

    def _check_pairing(self, points: dict[Thread, RetryPoint]) -> None:
        for world in {each.process.world for each in points}:
            ours = {
                each.process.rank or 0: point for each, point in points.items() if each.process.world is world
            }
            members = [each for each in self._session.table.live_ranks() if each.world is world]
            if cause := retries.refusal(ours, {each.rank or 0 for each in members}):
                raise RefusedError(cause, "`continue` lets the job go on as it is.")

    def _mark_the_stops(self, edit: Edit) -> None:
        for thread in self._session.selection.threads():
            if (stop := thread.stop) is not None and stop.place["file"] == edit["file"]:
                stop.place.setdefault("revision", edit["revision"] - 1)

    def _move_breakpoints(self, edit: Edit) -> None:
        """An editor moves its own, and they are then of the new text already."""
        points = [each for each in self._session.breakpoints.all() if each.spec.get("file") == edit["file"]]
        texts = [self._files.checked_against.get((edit["file"], each.spec["line"])) for each in points]
        for point, text in zip(points, texts, strict=True):
            line, _ = line_moves.moved(
                text or edit["before"] or edit["after"], edit["after"], point.spec["line"]
            )
            point.spec = {**point.spec, "line": line, "end_line": line}
            point.spec.pop("scope", None)
            with contextlib.suppress(UsageError):
                point.spec = self._files.check(point.spec, edit["after"])


def _raise_for(responses: list[Response[R]], outcome: str) -> None:
    failures: dict[str, set[int]] = {}
    for each in responses:
        if each.error is not None and each.error["code"] != "process-exited":
            failures.setdefault(each.error["message"], set()).add(each.thread.process.rank or 0)
    for message, ranks in failures.items():
        raise RankdbgError(f"{outcome}. On {ranksets.describe(ranks)}: {message}", code="refused")
