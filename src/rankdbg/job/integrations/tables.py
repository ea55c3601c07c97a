"""pandas and pyarrow, for `compare`. Their `__array__` rounds numbers, and leaves out labels and nulls."""

from __future__ import annotations

import sys
from typing import Any, Callable, Dict

from rankdbg.job.values import inspection
from rankdbg.job.values.viewers import is_a

State = Dict[str, Any]

_ROWS = 1024  # that are made into Python's objects at once
_NOT_IN_A_LIST = ("dictionary<", "extension<", "union<")  # Arrow's types that `to_pylist` loses a part of


def reader_of(value: Any) -> Callable[[Any], State] | None:
    """What gives all of its content, if that is known."""
    for module, names, reader in _READERS:
        if any(is_a(value, module, name) for name in names.split()):
            is_lossy = reader is _arrow_column and any(each in str(value.type) for each in _NOT_IN_A_LIST)
            return None if is_lossy else reader
    return None


def _elements(column: Any) -> Any:
    """Of a Series or an Index."""
    return column.to_numpy() if isinstance(column.dtype, sys.modules["numpy"].dtype) else column.array


def _labels(value: Any) -> State:
    stored = inspection.attributes(value).items()
    added = {name: each for name, each in stored if not name.startswith("_") or name in value._metadata}
    added.pop("_name", None)
    return {**added, "index": value.index, "attrs": value.attrs}


def _frame(value: Any) -> State:
    columns = [_elements(each) for _, each in value.items()]
    return {**_labels(value), "columns": value.columns, "values": columns}


def _series(value: Any) -> State:
    return {**_labels(value), "name": value.name, "values": _elements(value)}


def _index(value: Any) -> State:
    if value.nlevels > 1:
        return {f"get_level_values({at})": value.get_level_values(at) for at in range(value.nlevels)}
    return {"name": value.name, "freq": getattr(value, "freqstr", None), "values": _elements(value)}


def _range_index(value: Any) -> State:
    return {"name": value.name, "values": range(value.start, value.stop, value.step)}


def _categorical(value: Any) -> State:
    return {"categories": value.categories, "codes": value.codes, "ordered": value.ordered}


def _nullable(value: Any) -> State:
    dtype = value.dtype.numpy_dtype
    return {"isna()": value.isna(), "values": value.to_numpy(dtype, na_value=dtype.type(0))}


def _times(value: Any) -> State:
    return {"dtype": str(value.dtype), "asi8": value.asi8}


def _strings(value: Any) -> State:
    return {"dtype": str(value.dtype), "values": value.to_numpy(object, na_value=None)}


def _backed_by_arrow(value: Any) -> State:
    return {"dtype": str(value.dtype), "arrow": value.__arrow_array__()}


def _arrow_table(value: Any) -> State:
    fields = [(each.name, each.nullable, each.metadata) for each in value.schema]
    return {"schema": fields, "schema.metadata": value.schema.metadata, "columns": value.columns}


def _arrow_column(value: Any) -> State:
    """How it is cut into chunks does not count."""
    types, kind = sys.modules["pyarrow"].types, value.type
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time64(kind):
        value = value.cast("int64")  # `datetime` has no nanoseconds
    if not value.null_count and (types.is_integer(value.type) or types.is_floating(value.type)):
        return {"type": str(kind), "values": sys.modules["numpy"].asarray(value)}
    if len(value) <= _ROWS:
        return {"type": str(kind), "values": value.to_pylist()}
    slices = {f"slice({at}, {_ROWS})": value.slice(at, _ROWS) for at in range(0, len(value), _ROWS)}
    return {"type": str(kind), **slices}


_READERS = (
    ("pandas", "DataFrame", _frame),
    ("pandas", "Series", _series),
    ("pandas", "RangeIndex", _range_index),
    ("pandas", "Index", _index),
    ("pandas", "Categorical", _categorical),
    ("pandas.arrays", "IntegerArray FloatingArray BooleanArray", _nullable),
    ("pandas.arrays", "DatetimeArray TimedeltaArray PeriodArray", _times),
    ("pandas.arrays", "StringArray", _strings),
    ("pandas.arrays", "ArrowExtensionArray", _backed_by_arrow),
    ("pyarrow", "Table RecordBatch", _arrow_table),
    ("pyarrow", "Array ChunkedArray", _arrow_column),
)
