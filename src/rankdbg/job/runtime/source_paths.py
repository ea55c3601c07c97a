"""The files that a frame's source names, worked out from its variables without running the job's code."""

from __future__ import annotations

import ast
import inspect
import io
import linecache
import os
import re
from functools import lru_cache
from types import CodeType
from typing import Any, Iterator, Mapping

from rankdbg.job.runtime.frames import real_path

Names = Mapping[str, Any]

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_JOINS = ("join", "joinpath", "Path", "str", "fspath", "abspath", "realpath")
_MAX_ITEMS = 4096
_MAX_PATH = 4096


class _UnknownError(Exception):
    """Only running the job's code could tell."""


def statements_around(code: CodeType, line: int) -> list[ast.stmt]:
    """Those of the code's own function that hold the line, innermost first."""
    found: list[ast.stmt] = []
    for node in ast.walk(_tree_of(real_path(code.co_filename))):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            is_a_scope = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
            found = [] if is_a_scope else [node, *found]
    return found


def name_of(call: ast.Call) -> str:
    """`exists`, for `os.path.exists(...)`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def calls_in(node: ast.AST, names: Names, is_negated: bool = False) -> Iterator[tuple[ast.Call, Names, bool]]:
    """Each with the names that it sees, and whether it stands under `not`. A comprehension's is repeated."""
    if isinstance(node, (ast.GeneratorExp, ast.ListComp)) and len(node.generators) == 1:
        loop = node.generators[0]
        items = _value_or_none(loop.iter, names)
        if isinstance(loop.target, ast.Name) and not loop.ifs and type(items) in (list, tuple, range):
            for item in items[:_MAX_ITEMS]:
                yield from calls_in(node.elt, {**names, loop.target.id: item}, is_negated)
            return
    if isinstance(node, ast.Call):
        yield node, names, is_negated
    is_negated ^= isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    for child in ast.iter_child_nodes(node):
        yield from calls_in(child, names, is_negated)


def path_in(node: ast.expr, names: Names, may_be_a_descriptor: bool = False) -> str | None:
    value = _value_or_none(node, names)
    return path_of_descriptor(value) if may_be_a_descriptor and type(value) is int else path_of(value)


def path_of(value: Any) -> str | None:
    """For a text, a `Path` or a file object."""
    if type(value) in _FILES:
        value = getattr(value, "name", None)
    text = _plain(value)
    is_a_path = type(text) is str and 0 < len(text) < _MAX_PATH and text.isprintable()
    return os.path.realpath(text) if is_a_path else None


def path_of_descriptor(number: int) -> str | None:
    try:
        return os.readlink(f"/proc/self/fd/{number}")
    except OSError:
        return None


@lru_cache(maxsize=8)
def _tree_of(file: str) -> ast.AST:
    # An unknown escape would make the parser print a warning.
    source = re.sub(r"\\.", "__", "".join(linecache.getlines(file)))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


def _value_or_none(node: ast.expr, names: Names) -> Any:
    try:
        return _value(node, names)
    except (_UnknownError, LookupError, AttributeError, TypeError, ValueError, OSError):
        return None


def _value(node: ast.expr, names: Names) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, names), node.attr)
    if isinstance(node, ast.Subscript):
        owner = _value(node.value, names)
        if type(owner) in (list, tuple, dict) or type(owner).__name__ == "_Environ":
            is_wrapped = type(node.slice).__name__ == "Index"  # in Python 3.8
            return owner[_simple(node.slice.value if is_wrapped else node.slice, names)]  # type: ignore[attr-defined]
    if isinstance(node, ast.JoinedStr):
        return "".join(_simple(each, names) for each in node.values)
    if isinstance(node, ast.FormattedValue):
        return format(
            _simple(node.value, names), _simple(node.format_spec, names) if node.format_spec else ""
        )
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
        left, right = _simple(node.left, names), _simple(node.right, names)
        return left + right if isinstance(node.op, ast.Add) else os.path.join(left, right)
    if isinstance(node, ast.Call):
        return _result(node, names)
    raise _UnknownError


def _result(call: ast.Call, names: Names) -> Any:
    name, arguments = name_of(call), [_simple(each, names) for each in call.args]
    owner = _value(call.func.value, names) if isinstance(call.func, ast.Attribute) else None
    if name == "range":
        return range(*arguments)
    if name == "fileno" and type(owner) in _FILES:
        return owner
    if name in _JOINS and type(owner) is not str:
        return os.path.join(*([_plain(owner)] if name == "joinpath" else []), *map(str, arguments))
    raise _UnknownError


def _simple(node: ast.expr, names: Names) -> Any:
    value = _plain(_value(node, names))
    if type(value) not in (str, int):
        raise _UnknownError
    return value


def _plain(value: Any) -> Any:
    return str(value) if str(type(value).__module__).partition(".")[0] == "pathlib" else value
