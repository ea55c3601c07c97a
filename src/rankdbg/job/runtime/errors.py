"""The job's exceptions as text."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Iterator

from rankdbg.common.protocol.messages import Frame
from rankdbg.common.system import signal_errors
from rankdbg.job.runtime.frames import is_hidden, is_user, real_path, traceback_of

_MAX_CHARACTERS = 4000
_MAX_MEMBERS = 8
_MAX_MEMBER_CHARACTERS = 200
_CHAINED = re.compile(r"(?m)^(?:During handling of the above|The above exception was the direct) .*:$")
_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_FROM_A_WORKER = re.compile(r"Caught \S+ in DataLoader worker process \d+\.\s+Original ")
_AFTER_THE_FRAMES = re.compile(r"(?ms)^(?!Traceback \(most|\s).+")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def describe_error(error: BaseException) -> str:
    """A group's members follow it on the same line, since a verdict quotes only that."""
    if not _is_a_group(error):
        return _describe_alone(error)
    counts = Counter(map(_describe_member, _members(error)))
    members = [text if count == 1 else f"{text}, {count} times" for text, count in counts.items()]
    rest = sum(list(counts.values())[_MAX_MEMBERS:])
    return f"{_in_a_line(error)}: {'; '.join(members[:_MAX_MEMBERS])}" + (
        f"; and {rest} more" if rest else ""
    )


def remote_traceback(error: Any) -> str:
    """That of the DataLoader worker, Ray task or Ray actor whose exception this one passes on, if any."""
    text = str(error) if _is_a(error, "RayTaskError") else _workers_traceback(error)
    return _CHAINED.split(text)[-1]


def describe_failure(error: BaseException) -> str:
    """For a DataLoader worker's exception, the worker's own text. torch puts its whole traceback first."""
    if not _workers_traceback(error):
        return describe_error(error)
    first, newline, rest = _error_in(remote_traceback(error)).partition("\n")
    return f"{first} (in a DataLoader worker){newline}{rest}"


def chain_in_a_worker(error: BaseException) -> list[tuple[str, str, bool]]:
    """The latest first: each earlier exception's text, its traceback, and whether it is a cause."""
    whole = _workers_traceback(error)
    links = zip(_CHAINED.split(whole), _CHAINED.findall(whole))
    return [(_error_in(quote), quote, "direct cause" in link) for quote, link in links][::-1]


def frames_quoted_in(traceback: str) -> list[Frame]:
    return [
        {"file": real_path(file), "line": int(line), "function": function, "library": not is_user(file)}
        for file, line, function in reversed(_QUOTED_FRAME.findall(traceback))
        if not is_hidden(file)
    ]


def _workers_traceback(error: BaseException) -> str:
    texts = [*error.args[:1], vars(error).get("message")]
    found = (_FROM_A_WORKER.match(each) for each in texts if isinstance(each, str))
    return next((each.string[each.end() :] for each in found if each), "")


def _error_in(traceback: str) -> str:
    match = _AFTER_THE_FRAMES.search(traceback)
    return _without_its_middle(match[0].strip()) if match else "Exception"


def _without_its_middle(text: str) -> str:
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _message_of(error: Any) -> str:
    if _is_a(error, "RayTaskError"):  # its own is a whole traceback, with the cause at the end
        return f"a remote call raised {describe_error(error.cause)}"
    if _is_a(error, "RayError"):
        return _COLOURS.sub("", str(error))
    return error.msg if isinstance(error, SyntaxError) else str(error)


def _describe_alone(error: BaseException) -> str:
    try:
        text = _message_of(error)
    except Exception as failure:
        signal_errors.pass_on(failure)
        text = ""
    return f"{type(error).__name__}: {_without_its_middle(text)}" if text else type(error).__name__


def _is_a_group(error: object) -> bool:
    """By name, since before Python 3.11 the class is the `exceptiongroup` package's."""
    return _is_a(error, "BaseExceptionGroup") and isinstance(getattr(error, "exceptions", None), tuple)


def _is_a(error: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _members(group: Any) -> Iterator[BaseException]:
    """Those of the groups inside it too."""
    waiting = [group]
    while waiting:
        error = waiting.pop()
        if _is_a_group(error):
            waiting += reversed(error.exceptions)
        else:
            yield error


def _describe_member(error: BaseException) -> str:
    """With the user's line that raised it, which the group's own stack does not hold."""
    place = ""
    for link in traceback_of(error):
        if is_user(file := link.tb_frame.f_code.co_filename):
            place = f" ({file.rpartition('/')[2]}:{link.tb_lineno})"
    return _in_a_line(error) + place


def _in_a_line(error: BaseException) -> str:
    line = " ".join(_describe_alone(error).split())
    return line if len(line) <= _MAX_MEMBER_CHARACTERS else f"{line[:_MAX_MEMBER_CHARACTERS]}..."
