"""Compiles a function anew from its source, with calls of our hooks in it. All lines keep their numbers.

A variant finds the hooks in `sys`, and does without them in a process that has none.
"""

from __future__ import annotations

import ast
import dis
import tokenize
from types import CodeType
from typing import NamedTuple

from rankdbg.job.code import syntax
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.frames import real_path

AT_A_LINE, AROUND_A_CALL, CALL_AGAIN = "_rankdbg_line", "_rankdbg_call", "_rankdbg_again"
_HOOKS = "__import__('sys').__dict__"
_OURS = "_rankdbg"  # the parameter that marks a lambda
# A loop comes back to its first line, and a definition shares that with its own code.
_NOT_BEFORE = (ast.For, ast.AsyncFor, ast.While, *syntax.DEFINITIONS)


class Spot(NamedTuple):
    """Calls `AT_A_LINE` before a line, again and again until that returns false."""

    line: int
    names: tuple[str, ...]  # the hook gets a function that returns these variables
    token: str  # and this


class Wishes(NamedTuple):
    spots: tuple[Spot, ...] = ()
    is_retried: bool = False  # it runs inside `AROUND_A_CALL`, and `CALL_AGAIN` follows a swallowed error


def make(original: CodeType, wishes: Wishes) -> tuple[CodeType, Wishes] | None:
    """With the wishes that could be met. None if there is none, or if the source is not that of the code."""
    key, filename = syntax.key_of(original), original.co_filename
    try:
        tree = syntax.parse(_text_of(original), filename)
        plain = syntax.codes_by_key(syntax.build(tree, filename)).get(key)
    except (OSError, SyntaxError, ValueError):
        return None
    functions = (each for each in ast.walk(tree) if isinstance(each, syntax.FUNCTIONS))
    node = next((each for each in functions if syntax.key_of(each) == key), None)
    if node is None or plain is None or _essence(plain) != _essence(original):
        return None
    met = Wishes(tuple(each for each in wishes.spots if _insert(node, each)), wishes.is_retried)
    if met.is_retried:
        _enclose(node)
    if met == Wishes():
        return None
    variant = syntax.codes_by_key(syntax.build(tree, filename))[key]
    inner = {syntax.key_of(each): each for each in original.co_consts if type(each) is CodeType}
    distinct = syntax.codes_by_key(plain)
    constants = [
        inner.get(syntax.key_of(each), each)
        if _is_the_jobs(each) and syntax.key_of(each) in distinct
        else each
        for each in variant.co_consts
    ]
    return variant.replace(co_consts=tuple(constants)), met


def tokens_ahead(variant: CodeType, spots: tuple[Spot, ...]) -> dict[int, str]:
    """By offset, the spot that is yet to come on the same line."""
    tokens, ahead, token = {each.token for each in spots}, {}, None
    for instruction in reversed(list(dis.get_instructions(variant))):
        if instruction.opname == "LOAD_CONST" and type(instruction.argval) is str:
            token = instruction.argval if instruction.argval in tokens else token
        if token is not None:
            ahead[instruction.offset] = token
        if instruction.starts_line:
            token = None
    return ahead


def is_ours(code: CodeType) -> bool:
    return code.co_varnames[:1] == (_OURS,)


def _is_the_jobs(constant: object) -> bool:
    return type(constant) is CodeType and not is_ours(constant)


def _text_of(code: CodeType) -> str:
    if (revision := revisions.revision_of(code)) is not None:
        return revisions.texts[real_path(code.co_filename)][revision]
    with tokenize.open(real_path(code.co_filename)) as file:
        return file.read()


def _essence(code: CodeType) -> object:
    constants = [each for each in code.co_consts if type(each) is not CodeType]
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, names, constants, list(dis.findlinestarts(code))


def _insert(function: ast.AST, spot: Spot) -> bool:
    blocks = (each for node in ast.walk(function) for each in vars(node).values() if isinstance(each, list))
    found = [
        (block, at)
        for block in blocks
        for at, each in enumerate(block)
        if isinstance(each, ast.stmt) and each.lineno == spot.line
    ]
    if len(found) != 1 or isinstance(found[0][0][found[0][1]], _NOT_BEFORE):
        return False
    (block, at), values = found[0], "".join(f"{name}, " for name in spot.names)
    read = f"lambda *{_OURS}: ({values})" if values else "()"
    call = f"{_HOOKS}.get({AT_A_LINE!r}, ().__contains__)([{spot.token!r}, {read}])"
    block[at:at] = syntax.statements(f"while {call}: pass", spot.line)
    return True


def _enclose(function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    """On the line of `def`, which has no code otherwise."""
    template = (
        f"with {_HOOKS}.get({AROUND_A_CALL!r}, __import__('contextlib').nullcontext)(): pass\n"
        f"return {_HOOKS}[{CALL_AGAIN!r}]()"
    )
    block, again = syntax.statements(template, function.lineno)
    start = ast.get_docstring(function) is not None
    block.body = [*function.body[start:], *syntax.statements("return", function.lineno)]
    function.body[start:] = [block, again]
