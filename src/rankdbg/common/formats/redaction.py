"""Recognises secrets, which must not reach a file that people share."""

from __future__ import annotations

import re
from typing import Mapping

HIDDEN = "<secret>"

_SECRET_NAME = re.compile(
    r"(?:token|secrets?|passw(?:or)?d|passphrase|credentials?|apikey|(?<![a-z])(?:key|pass|pwd|auth|cookie|pat))"
    r"(?:[_-](?:id|key|base|value|\d+))?$",
    re.IGNORECASE,
)
_MODEL_TOKEN = re.compile(
    r"(?:pad|eos|bos|unk|sep|cls|mask|image|start|end|stop|per|max)[_-]token"
    r"|(?:text|input|label|output|sort|data)[_-]key",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
_ASSIGNED_TEXT = re.compile(r"""\b(\w{1,60})["'\]]{0,2}\s?[=:]\s?(["'])([^"'\n]{6,200})\2""")
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16}|xox[bap]-[\w-]{10,})"
    r"|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
)


def is_secret(name: str, value: str) -> bool:
    is_named_so = _SECRET_NAME.search(name) and not _MODEL_TOKEN.search(name)
    return bool(value and (is_named_so or _SECRET_VALUE.search(value)))


def secret_arguments(words: list[str]) -> dict[int, str]:
    """The places of the words that hold a secret, each with the name of its option or variable."""
    found = {}
    for place, (before, word) in enumerate(zip(["", *words], words)):
        name, equals, value = word.partition("=")
        if equals and is_secret(name, value):
            found[place] = name
        elif is_secret(before if before.startswith("-") and not word.startswith("-") else "", word):
            found[place] = before if before.startswith("-") else "an argument"
    return found


def without_secrets(words: list[str]) -> list[str]:
    shown = list(words)
    for place, name in secret_arguments(words).items():
        shown[place] = f"{name}={HIDDEN}" if words[place].startswith(f"{name}=") else HIDDEN
    return shown


def scrub(text: str, environment: Mapping[str, str]) -> str:
    """For a message or a line of source."""
    for name, value in environment.items():
        if name == "PWD":  # the working folder, and no password
            continue
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret(name, value):
            text = text.replace(value, HIDDEN)

    def hide(match: re.Match[str]) -> str:
        return match[0].replace(match[3], HIDDEN) if is_secret(match[1], match[3]) else match[0]

    return _ASSIGNED_TEXT.sub(hide, _SECRET_VALUE.sub(HIDDEN, text))
