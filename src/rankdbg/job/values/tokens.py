"""Turns token ids back into text, with the job's own tokenizer."""

from __future__ import annotations

import gc
import sys
from itertools import groupby
from types import FrameType
from typing import TYPE_CHECKING, Any

from rankdbg.job.engine import frame_locals
from rankdbg.job.values import parts, viewers

if TYPE_CHECKING:
    from rankdbg.common.protocol.requests import Decoded

_MASKED = -100  # the label that cross entropy ignores
_MAX_ROWS, _MAX_TOKENS = 4, 8192


def batch_in(frames: list[FrameType]) -> dict[str, Any]:
    """The innermost that has labels, or else the innermost."""
    scopes = [frame_locals.read(frame) for frame in frames]
    places = [each for scope in scopes for each in (scope, *filter(_is_a_mapping, scope.values()))]
    batches = [each for each in places if viewers.is_array(each.get("input_ids"))]
    if not batches:
        raise LookupError("no frame of this rank has `input_ids`. Name the ids, as in `decode batch`")
    return next((each for each in batches if viewers.is_array(each.get("labels"))), batches[0])


def decode(batch: Any) -> Decoded:
    ids, labels = (batch.get("input_ids"), batch.get("labels")) if _is_a_mapping(batch) else (batch, None)
    tokenizer, (rows, more) = _tokenizer(), _rows(ids)
    masks = (
        [[label == _MASKED for label in row] for row in _rows(labels)[0]] if viewers.is_array(labels) else []
    )
    has_labels = list(map(len, masks)) == list(map(len, rows))  # those of a classifier are not the tokens'
    if not has_labels:
        masks = [[False] * len(row) for row in rows]
    return {
        "tokenizer": str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__),
        "sequences": [
            [
                (_text(tokenizer, [token for token, _ in run]), is_masked)
                for is_masked, run in groupby(zip(row, mask), lambda pair: pair[1])
            ]
            for row, mask in zip(rows, masks)
        ],
        "more": more,
        "has_labels": has_labels,
    }


def _is_a_mapping(value: object) -> bool:
    return issubclass(type(value), parts.MAPPINGS)


def _rows(ids: Any) -> tuple[list[list[int]], int]:
    array = viewers.array_view(ids)
    if array is None:
        if type(ids) is not list or not all(type(each) is int for each in ids):
            raise TypeError("that is neither token ids, nor a batch with `input_ids`")
        return [ids[:_MAX_TOKENS]], 0
    if array.data is None or "int" not in array.dtype or len(array.shape) not in (1, 2):
        raise TypeError(array.unreadable or "token ids are integers, in one or two dimensions")
    with viewers.untouched():
        data = array.data if len(array.shape) == 2 else array.data[None]
        return array.on_host(data[:_MAX_ROWS, :_MAX_TOKENS]).tolist(), max(len(data) - _MAX_ROWS, 0)


def _tokenizer() -> Any:
    """Wherever it is: a data collator often holds the only reference."""
    base = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    kinds = [] if base is None else [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # Not `gc.get_objects`: a thread cannot finish a tuple while that list holds it.
    for each in gc.get_referrers(*kinds):
        if type(each) in kinds:
            return each
    raise LookupError("this rank has no Hugging Face tokenizer")


def _text(tokenizer: Any, ids: list[int]) -> str:
    size = len(tokenizer)
    runs = ((is_known, list(run)) for is_known, run in groupby(ids, lambda token: 0 <= token < size))
    return "".join(
        tokenizer.decode(run) if is_known else "".join(f"<no token {each}>" for each in run)
        for is_known, run in runs
    )
