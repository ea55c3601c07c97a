"""What the hub needs from a rank that has failed, and from its peers at that moment."""

from __future__ import annotations

import ast
import os
import re
from itertools import islice, takewhile, zip_longest
from types import FrameType
from typing import TYPE_CHECKING, Iterator

from rankdbg.common.domain import failures
from rankdbg.common.formats import redaction
from rankdbg.common.protocol.messages import Frame
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.engine import frame_locals
from rankdbg.job.runtime import errors, source_paths, stacks, threads
from rankdbg.job.runtime.frames import traceback_of

if TYPE_CHECKING:
    from rankdbg.common.protocol.crashes import EarlierError
    from rankdbg.common.protocol.requests import Whereabouts
    from rankdbg.job.agent.hooks import ModelReader

_MAX_LINKS = 32
_MAX_FILES = 32
_USERS_CALLS = 2
_IS_A_LOG = re.compile(r"^/(dev|proc)/|\.(log|out|err)$")


def chain_of(error: BaseException) -> list[EarlierError]:
    """The exceptions that a traceback would print before this one."""
    chain: list[EarlierError] = []
    links = list(_links_from(error))
    for later, earlier in zip_longest(links, links[1:]):
        chain += [
            {"text": text, "top": _top_of(errors.frames_quoted_in(quote)), "is_cause": is_cause}
            for text, quote, is_cause in errors.chain_in_a_worker(later)
        ]
        if earlier is not None:
            text, top = errors.describe_failure(earlier), _top_of(_without_callers(earlier))
            chain.append({"text": text, "top": top, "is_cause": earlier is later.__cause__})
    return [{**each, "text": redaction.scrub(each["text"], os.environ)} for each in chain]


def files_of(error: BaseException) -> list[str]:
    """Those that the failing call may have been reading. The hub keeps the ones that are being written."""
    near = (path for link in _links_from(error) for path in _paths_near(link))
    paths = dict.fromkeys(each for each in near if each and not _IS_A_LOG.search(each))
    shareable = (each for each in paths if redaction.scrub(each, os.environ) == each)
    return list(islice(filter(os.path.isfile, shareable), _MAX_FILES))


def is_for_lack_of_memory(error: BaseException) -> bool:
    return failures.is_out_of_memory(errors.describe_failure(error))


def frames_of(error: BaseException) -> list[FrameType]:
    return [entry.frame for entry in stacks.of_error(error)]


def whereabouts(reader: ModelReader | None) -> Whereabouts:
    stack = stacks.describe_thread(threads.rank_ident())
    op = next((each.as_wait()["op"] for each in oplog.unfinished() if each.has_begun), "")
    top = _top_of(stack) or next(iter(stack), None)
    return {"top": top, "op": op, "model": reader.model() if reader else None}


def _links_from(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen and len(seen) < _MAX_LINKS:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _top_of(stack: list[Frame]) -> Frame | None:
    return next((frame for frame in stack if not frame["library"]), None)


def _without_callers(error: BaseException) -> list[Frame]:
    """The callers of the frame that caught an exception have since moved on."""
    own = {id(link.tb_frame) for link in traceback_of(error)}
    return [each.describe() for each in stacks.of_error(error) if id(each.frame) in own]


def _paths_near(error: BaseException) -> Iterator[str | None]:
    """All in a library's frames. The user's hold other files too, so there only the failing call's count."""
    if isinstance(error, OSError):
        yield source_paths.path_of(error.filename)
    entries = stacks.of_error(error)
    for entry in takewhile(lambda each: each.is_library, entries):
        yield from map(source_paths.path_of, frame_locals.read(entry.frame).values())
    for frame, line in islice((each for each in entries if not each.is_library), _USERS_CALLS):
        names = {**frame.f_globals, **frame_locals.read(frame)}
        for statement in source_paths.statements_around(frame.f_code, line)[:1]:
            heads = statement.items if isinstance(statement, ast.With) else [statement]
            for call, seen, _ in (each for head in heads for each in source_paths.calls_in(head, names)):
                given = [*call.args, *(each.value for each in call.keywords)]
                owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
                yield from (source_paths.path_in(each, seen) for each in (*owner, *given))
