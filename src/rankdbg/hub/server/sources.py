"""Checks a breakpoint against the source, so that one which can never hit says why at once."""

from __future__ import annotations

import ast
import importlib.util
import os
import warnings
from collections.abc import Iterator
from types import CodeType

from rankdbg.common.domain import hit_counts
from rankdbg.common.protocol.messages import BreakpointSpec
from rankdbg.errors import UsageError

_LOOPS_AND_BLOCKS = (ast.For, ast.AsyncFor, ast.While, ast.Try, ast.Match)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def decode(data: bytes) -> str:
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError):  # Python tolerates stray bytes in comments
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return decode(file.read())
    except FileNotFoundError:
        raise UsageError(
            f"There is no file {path}.", "Check the path, and any path mapping.", code="not-found"
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def check(wanted: BreakpointSpec, text: str) -> BreakpointSpec:
    """Complete a breakpoint, moving it to the next line with code. Raises UsageError."""
    check_conditions(wanted)
    if "step" in wanted or "module" in wanted:
        return wanted
    if "function" in wanted:
        if not all(part.isidentifier() for part in wanted["function"].split(".")):
            raise UsageError(
                f"{wanted['function']!r} is not a function's name.", "Write it as module.function."
            )
        return wanted
    return {**wanted, **_locate(text, wanted["file"], wanted["line"])}


def check_conditions(spec: BreakpointSpec) -> None:
    if condition := spec.get("condition"):
        try:
            ast.parse(condition.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UsageError(
                f"The condition `{condition}` is not a Python expression: {cause}.",
                "An example: RANK == 0 and step > 10",
            ) from None
    if hit_condition := spec.get("hit_condition"):
        try:
            hit_counts.parse(hit_condition)
        except ValueError as error:
            raise UsageError(str(error), "Write it as 5, >= 5 or % 5.") from None


def _locate(text: str, path: str, line: int) -> BreakpointSpec:
    name, length = os.path.basename(path), len(text.removesuffix("\n").split("\n"))
    if not 1 <= line <= length:
        raise UsageError(f"{name} has no line {line}.", f"Its lines are 1 to {length}.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            module = compile(tree, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        if not path.endswith(".py"):
            raise UsageError(
                f"{name} is not Python source.", "Breakpoints work in Python code only."
            ) from None
        return {"line": line}  # the job's Python may be newer than ours

    owners: dict[int, set[int]] = {}
    for code in _all_code(module):
        for _, _, number in code.co_lines():
            if number is not None and number >= line:
                scopes = owners.setdefault(number, set())
                if code.co_name not in _COMPREHENSIONS:
                    scopes.add(0 if code is module else code.co_firstlineno)
    if not owners:
        raise UsageError(f"{name} has no code at line {line} or after it.", "Choose a line with a statement.")
    found = min(owners)
    located: BreakpointSpec = {"line": found, "end_line": _end_of_statement(tree, found)}
    if len(owners[found]) == 1:
        located["scope"] = owners[found].pop()
    return located


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


def _end_of_statement(tree: ast.AST, line: int) -> int:
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and node.lineno == line:
            if isinstance(node, _LOOPS_AND_BLOCKS + _DEFINITIONS):
                return line  # a loop comes back to its first line on purpose
            return (node.test if isinstance(node, ast.If) else node).end_lineno or line
    return line
