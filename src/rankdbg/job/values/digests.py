"""Hashes the parts of a value, in bounded memory and with bounded effort.

Effort is counted, and not timed, so that ranks with equal values give up at the same place.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import Any, Callable

from rankdbg.common.protocol.messages import UNSURE
from rankdbg.job.values import exact, parts, rendering, unread, viewers
from rankdbg.job.values.array import Array, UnreadableError
from rankdbg.job.values.parts import Part, Slice

CHUNK = 1 << 18  # elements of an array

# The unit is one character of plain data's repr. All of it takes about 20 seconds.
FULL_EFFORT = 1_600_000_000
_FOR_AN_ENTRY, _FOR_A_PART, _FOR_AN_ARRAY = 120, 1500, 6000
_WORTH_KEEPING, _HUGE = 100_000, 2_000_000

_MAX_KEPT = 100_000
_MAX_SKIPPED = 10
_MAX_ELEMENTS = 1 << 33
_MAX_DEPTH = 60
_MAX_NESTED_OBJECTS = 4


class Kept:
    """Digests that were costly. The search for a difference needs them again."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str, int], tuple[Any, object]] = {}
        self._room = _MAX_KEPT

    def get(self, what: str, part: Part) -> Any:
        return self._found.get((what, part.path, id(part.value)), (None, None))[0]

    def put(self, what: str, part: Part, digests: object, count: int) -> None:
        if count < self._room:
            self._room -= count + 1
            self._found[what, part.path, id(part.value)] = (digests, part.value)  # its id must not be reused


class Hasher:
    """Serves one request."""

    def __init__(self, kept: Kept, effort: int = FULL_EFFORT) -> None:
        self.has_met_a_huge_repr = False
        self._kept = kept
        self._effort_left = effort
        self._skipped: list[str] = []
        self._gave_up_at: str | None = None

    @property
    def is_spent(self) -> bool:
        return self._effort_left < 0

    @property
    def skipped(self) -> list[str]:
        if self._gave_up_at is None:
            return self._skipped
        what = f"{self._gave_up_at} and what follows" if self._gave_up_at else "its content"
        return [f"{what} (too many items)", *self._skipped]

    def digest(self, part: Part) -> str:
        text = self._text(part)
        return UNSURE * text.startswith(UNSURE) + exact.hash_of(text)

    def with_digests(self, inner: list[Part]) -> list[tuple[Part, str]]:
        return [(each, self.digest(each)) for each in inner]

    def blocks(self, part: Part) -> dict[int, str]:
        """The digests of a long container's blocks."""
        found: dict[int, str] | None = self._kept.get("blocks", part)
        if found is None:
            found = self._buckets(part) if parts.is_keyed(part.value) else self._runs(part)
            self._kept.put("blocks", part, found, len(found))
        return found

    def chunks(self, part: Part, array: Array) -> list[str] | None:
        """The digests of an array's chunks. None if it cannot be read."""
        found: list[str] | None = self._kept.get("chunks", part)
        if found is not None:
            return found
        if array.is_shard and part.path:  # one that is asked for by itself is still compared
            self._skip(array.about_shards)
            return None
        try:
            if array.data is None or array.size > _MAX_ELEMENTS:
                raise UnreadableError(array.unreadable or "too large")
            with viewers.untouched():
                found = [
                    exact.hash_of(array.flat_bytes(at, at + CHUNK)) for at in range(0, array.size, CHUNK)
                ]
        except UnreadableError as error:
            self._skip(f"the data{f' of {part.path}' if part.path else ''} ({error})")
            return None
        self._kept.put("chunks", part, found, len(found))
        return found

    def _text(self, part: Part) -> str:
        """The repr of plain data, and a digest of all else."""
        if self.is_spent and type(part.value) not in exact.SCALARS:
            self._give_up(part.path)
            return UNSURE
        if texts := self._plain_texts([part.value]):
            return texts[0]
        digest: str | None = self._kept.get("digest", part)
        if digest is None:
            before = self._effort_left
            self._effort_left -= _FOR_A_PART
            digest = self._digest_of(self._content(part))
            if (effort := before - self._effort_left) > _WORTH_KEEPING:
                self._kept.put("digest", part, digest, 1)
                self.has_met_a_huge_repr |= effort > _HUGE and _has_its_own_repr(part.value)
        return digest

    def _texts(self, values: list[Any], part_at: Callable[[int], Part]) -> list[str]:
        return self._plain_texts(values) or [self._text(part_at(at)) for at in range(len(values))]

    def _plain_texts(self, values: list[Any]) -> list[str] | None:
        texts = exact.plain_texts(values)
        self._effort_left -= sum(map(len, texts or ()))
        return texts

    def _digest_of(self, content: list[str]) -> str:
        digest = exact.hash_of("\0".join(content))
        return digest + "#" if self._gave_up_at is None else UNSURE + digest  # never a repr

    def _content(self, part: Part) -> list[str]:
        value, kind = part.value, type(part.value).__name__
        if type(value) is Slice:
            return [exact.hash_of_text(value.owner.value, value.start, value.stop)]
        if id(value) in part.outer:
            return ["itself"]
        if len(part.outer) > _MAX_DEPTH:
            return self._too_deep(part)
        if (array := viewers.content(value)) is not None:
            companions = [each.path + self._text(each) for each in companions_of(part, array)]
            return [self.content_of_array(part, array), *companions]
        if what := unread.of(part):
            self._skip(what)
        if parts.is_long(value):
            return [kind, str(len(value)), str(self.blocks(part)), *map(self._text, parts.order_of(part))]
        inner = parts.inside(part)
        if not inner:
            return [kind, self._content_of_leaf(part)]
        if inner[0].objects > _MAX_NESTED_OBJECTS:
            return self._too_deep(part)
        if not issubclass(type(value), parts.SEQUENCES):
            inner.sort(key=lambda each: each.path)  # their order does not count
        self._effort_left -= _FOR_AN_ENTRY * len(inner)
        texts = self._texts([each.value for each in inner], inner.__getitem__)
        return [kind, *(each.path for each in inner), *texts]

    def content_of_array(self, part: Part, array: Array) -> str:
        """Not the device: cuda:0 and cuda:1 hold the same content."""
        self._effort_left -= _FOR_AN_ARRAY
        kind, chunks = f"{array.shape} {array.dtype}", self.chunks(part, array)
        if chunks is not None and not array.is_whole:
            self._skip(f"what {part.path or f'this {array.kind}'} holds beyond the array that it converts to")
        return kind if chunks is None else f"{kind} {tuple(array.data.shape)} {chunks}"

    def _content_of_leaf(self, part: Part) -> str:
        text = exact.text_of(part.value)
        if issubclass(type(part.value), exact.SETS):
            self._effort_left -= _FOR_AN_ENTRY * len(part.value)
        elif issubclass(type(part.value), exact.TEXTS):
            self._effort_left -= len(part.value) // 8
        return text

    def _runs(self, part: Part) -> dict[int, str]:
        def digest(items: list[Any], start: int) -> str:
            return self._digest_of(self._texts(items, lambda at: part.child(f"[{start + at}]", items[at])))

        found: dict[int, str] = {}
        for number, items in enumerate(parts.runs(part.value)):
            if self.is_spent:
                self._give_up(f"{part.path}[{number * parts.BLOCK}]")
            found[number] = UNSURE if self.is_spent else digest(items, number * parts.BLOCK)
        return found

    def _buckets(self, part: Part) -> dict[int, str]:
        """Sums, since ranks may hold the same items in different orders. So it takes all of them or none."""

        def add(keys: list[Any], values: list[Any]) -> None:
            self._effort_left -= _FOR_A_PART * sum(kind not in exact.PLAIN for kind in map(type, keys))
            names = exact.names_of(keys)
            for name, text in zip(names, self._texts(values, lambda at: part.entry(names[at], values[at]))):
                digest = blake2b(f"{name}\0{text}".encode(errors="replace"), digest_size=12).digest()
                sums[parts.bucket_of(name)] += int.from_bytes(digest, "big")

        sums, gave_up_before = [0] * parts.BUCKETS, self._gave_up_at
        self._effort_left -= _FOR_AN_ENTRY * len(part.value)
        for keys, values in parts.entries(part.value):
            if self.is_spent:
                break
            add(keys, values)
        if self.is_spent:
            self._gave_up_at = part.path if gave_up_before is None else gave_up_before
            return dict.fromkeys(range(parts.BUCKETS), UNSURE)
        return {number: hex(total) for number, total in enumerate(sums)}

    def _too_deep(self, part: Part) -> list[str]:
        self._skip(f"{part.path}, which is nested too deeply")
        return []

    def _give_up(self, path: str) -> None:
        if self._gave_up_at is None:
            self._gave_up_at = path

    def _skip(self, what: str) -> None:
        if len(self._skipped) < _MAX_SKIPPED and what not in self._skipped:
            self._skipped.append(what)


def _has_its_own_repr(value: object) -> bool:
    """One that may spell out every item."""
    kind = type(value)
    return not (rendering.reads_in_part(kind) or kind.__repr__ is object.__repr__ or viewers.brief(value))


def companions_of(part: Part, array: Array) -> list[Part]:
    return [part.child(f".{name}", each, True) for name, each in array.companions.items()]
