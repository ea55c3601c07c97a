"""This rank's side of `compare`. Values are hashed here; only the chunks that differ ever travel.

The hub finds a difference by opening the parts whose digests differ, one level at a time.
"""

from __future__ import annotations

import base64
import contextlib
import time
from types import ModuleType
from typing import Any

from rankdbg.common.protocol.messages import UNSURE, ChunkDifference, Fingerprint, Leaf, OpenedPart
from rankdbg.common.system import signal_errors
from rankdbg.job.runtime.errors import describe_error
from rankdbg.job.values import exact, inspection, parts, rendering, summary, viewers
from rankdbg.job.values.array import Array, UnreadableError, unravel
from rankdbg.job.values.digests import CHUNK, FULL_EFFORT, Hasher, Kept, companions_of
from rankdbg.job.values.parts import Block, Part, Slice

_MAX_PARTS_AT_ONCE = 25_000
# All locals together must be done before the hub stops waiting.
_EFFORT_FOR_A_LOCAL = FULL_EFFORT // 4
_SECONDS_FOR_LOCALS = 12


class Comparison:
    """One value, and those of its parts that the hub has been told of."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._parts = {"": Part(value)}
        self._kept = Kept()
        self._has_a_huge_repr = False

    def fingerprint(self, effort: int = FULL_EFFORT) -> Fingerprint:
        hasher = Hasher(self._kept, effort)
        digest = hasher.digest(self._parts[""])
        self._has_a_huge_repr = hasher.has_met_a_huge_repr
        text, number = self._text_of(self._value), _as_number(self._value)
        return {"digest": digest, "text": text, "number": number, "skipped": hasher.skipped}

    def digests(self, paths: list[str]) -> dict[str, OpenedPart]:
        """Opens those that have parts, as far as one answer holds them."""
        hasher, room = Hasher(self._kept), _MAX_PARTS_AT_ONCE
        wanted = [self._parts[path] for path in paths]
        buckets = _contents_of_buckets(wanted)
        opened: dict[str, OpenedPart] = {}
        for part in wanted:
            if room <= 0 or hasher.is_spent:
                break
            if part.path in buckets:
                inner = hasher.with_digests(buckets[part.path])
            elif not (inner := _open(part, hasher)):
                continue
            self._parts.update((each.path, each) for each, _ in inner)
            digests = {each.path: digest for each, digest in inner}
            opened[part.path] = {"digests": digests, "in_blocks": parts.is_long(part.value)}
            room -= len(inner)
        return opened

    def leaf(self, path: str) -> Leaf:
        part = self._parts[path]
        value = part.value
        if type(value) is Block:
            return {"text": ""}
        if type(value) is Slice:
            return {"text": rendering.render(value.owner.value[value.start : value.stop])}
        if parts.is_long(value):
            return {"text": _size_of(value)}
        array = viewers.content(value)
        chunks = None if array is None else Hasher(self._kept).chunks(part, array)
        if array is None or chunks is None:
            return {"text": self._text_of(value)}
        return {
            "text": rendering.render(value),
            "shape": list(array.data.shape),
            "dtype": array.dtype,
            "is_shard": array.is_shard,
            "chunks": chunks if array.is_numeric else [],
        }

    def chunk(self, path: str, index: int) -> str:
        with viewers.untouched():
            return base64.b64encode(self._array(path).flat_bytes(index * CHUNK, (index + 1) * CHUNK)).decode()

    def difference(self, path: str, index: int, theirs: str) -> ChunkDifference:
        array = self._array(path)
        with viewers.untouched():
            found = array.difference(index * CHUNK, (index + 1) * CHUNK, base64.b64decode(theirs))
        our_element, their_element = summary.spell_apart(found.ours, found.theirs, array.dtype)
        return {
            "elements": found.elements,
            "largest": repr(found.largest),
            "index": unravel(found.at, tuple(array.data.shape)),
            "theirs": their_element,
            "ours": our_element,
        }

    def _text_of(self, value: Any) -> str:
        kind = type(value)
        if not self._has_a_huge_repr or kind in (*exact.SCALARS, str, bytes) or viewers.is_array(value):
            return rendering.render(value)
        return _size_of(value) if issubclass(kind, parts.CONTAINERS + exact.TEXTS) else object.__repr__(value)

    def _array(self, path: str) -> Array:
        array = viewers.content(self._parts[path].value)
        assert array is not None
        return array


def fingerprints(variables: dict[str, Any]) -> dict[str, Fingerprint]:
    deadline = time.monotonic() + _SECONDS_FOR_LOCALS

    def fingerprint(value: object) -> Fingerprint:
        reason = "there was no time left"
        if time.monotonic() < deadline or type(value) in exact.SCALARS:
            try:
                return Comparison(value).fingerprint(_EFFORT_FOR_A_LOCAL)
            except Exception as error:  # one odd object must not hide the rest
                signal_errors.pass_on(error)
                reason = describe_error(error)
        return {"digest": UNSURE, "text": "", "number": None, "skipped": [f"its content ({reason})"]}

    return {
        name: fingerprint(value)
        for name, value in variables.items()
        if inspection.is_listed(name) and not issubclass(type(value), ModuleType)
    }


def _open(part: Part, hasher: Hasher) -> list[tuple[Part, str]]:
    """The parts of anything but a bucket, with their digests."""
    value = part.value
    if part.path.endswith(".__class__"):  # its attributes are listed as the instance's
        return []
    if type(value) is Block:
        return [] if parts.is_keyed(value.owner.value) else hasher.with_digests(parts.in_run(value))
    if type(value) is Slice or issubclass(type(value), exact.TEXTS):
        return hasher.with_digests(parts.slices(part))
    if (array := viewers.content(value)) is not None:
        others = hasher.with_digests(companions_of(part, array))
        return [(part, exact.hash_of(hasher.content_of_array(part, array))), *others] if others else []
    kind = (part.child(".__class__", type(value)), exact.hash_of(type(value).__name__))
    if parts.is_long(value):
        blocks = [(part.block(number), digest) for number, digest in hasher.blocks(part).items()]
        return [kind, *blocks, *hasher.with_digests(parts.order_of(part))]
    inner = hasher.with_digests(parts.inside(part))
    return [kind, *inner] if inner else []


def _contents_of_buckets(wanted: list[Part]) -> dict[str, list[Part]]:
    """Of as many as one answer holds. Each container is read once, however many of its buckets are wanted."""
    numbers: dict[str, list[int]] = {}
    owners, room = {}, _MAX_PARTS_AT_ONCE
    for block in (each.value for each in wanted if type(each.value) is Block):
        if parts.is_keyed(block.owner.value) and room > 0:
            room -= len(block.owner.value) // parts.BUCKETS
            owners[block.owner.path] = block.owner
            numbers.setdefault(block.owner.path, []).append(block.number)
    return {
        owner.block(number).path: found
        for path, owner in owners.items()
        for number, found in parts.in_buckets(owner, numbers[path]).items()
    }


def _size_of(value: Any) -> str:
    return f"{type(value).__name__} of {len(value):,} items"


def _as_number(value: Any) -> str | None:
    """As text, since JSON has no NaN."""
    array = viewers.array_view(value)
    if array is not None and array.data is not None and array.size == 1:
        with contextlib.suppress(UnreadableError):
            value = array.on_host(array.data).item()
    elif type(value).__module__ == "numpy" and array is None and hasattr(value, "item"):
        value = value.item()
    is_number = type(value) is float or (type(value) is int and value.bit_length() < 1000)
    return repr(float(value)) if is_number else None
