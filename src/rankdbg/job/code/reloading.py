"""Takes a file's edit into the live functions and classes. Preparing it changes nothing, and may fail."""

from __future__ import annotations

import ast
import linecache
import time
from collections import Counter, defaultdict
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator, NamedTuple

from rankdbg.common.protocol.edits import Edit, Reloaded
from rankdbg.job.code import additions, live, syntax, unknown_text, variants
from rankdbg.job.code.instrumenter import instrumenter
from rankdbg.job.code.syntax import Definition
from rankdbg.job.runtime import revisions
from rankdbg.job.runtime.live_frames import FrameCopy
from rankdbg.job.runtime.modules import reloaded_at


class _Pair(NamedTuple):
    name: str  # qualified
    old: Definition
    new: Definition
    is_inner: bool  # of a function

    @property
    def has_changed(self) -> bool:
        return ast.dump(self.old) != ast.dump(self.new)


class Reload:
    def __init__(self, edit: Edit, functions: list[FunctionType]) -> None:
        """`functions` are the live ones of the edit's file."""
        file = edit["file"]
        self.result: Reloaded = {"file": file, "changed": [], "added": [], "running": [], "left_out": []}
        self._edit, self._functions = edit, functions
        self._actions: list[Callable[[], object]] = []
        frames, modules = live.frames_in([file]), live.modules_of([file])
        codes = [*(each.__code__ for each in functions), *(each.f_code for each in frames)]
        self._filename = codes[0].co_filename if codes else file
        self.is_loaded = bool(codes or modules)
        running = [frame.f_globals for frame in filter(None, map(FrameCopy.original, frames))]
        held = [*modules, *(each.__globals__ for each in functions), *running]
        namespaces = list({id(each): each for each in held}.values())
        new, self._is_old_known = syntax.parse(edit["after"], self._filename), bool(edit["before"])
        if self._is_old_known or not namespaces:
            old = syntax.parse(edit["before"], self._filename)
            self._old_keys = set(syntax.codes_by_key(syntax.build(old, self._filename)))
        else:
            old, self._old_keys = unknown_text.as_far_as_loaded(new, namespaces[0]), set()
            self._leave("Its old text is unknown, so a changed constant or decorator is not noticed.")
        self._module = syntax.build(new, self._filename)
        self._codes = syntax.codes_by_key(self._module)
        self._pairs = {syntax.key_of(each.old): each for each in _pairs_in(old, new, "", False)}
        self._changed = {key for key, each in self._pairs.items() if each.has_changed}
        self._predecessors: dict[int, CodeType] = {}
        self._to_define_anew: set[ast.AST] = set()
        for function in functions:
            self._prepare(function)
        self._additions = [
            additions.Additions(old, new, names, self._module, self._to_define_anew, self.result)
            for names in namespaces
        ]
        changed = [each for key, each in self._pairs.items() if key in self._changed and _is_a_function(each)]
        self.result["changed"] = list(dict.fromkeys(each.name for each in changed if not each.is_inner))
        self.result["running"] = [each.name for each in changed if self._is_running(each, frames)]
        for each in filter(_has_a_cache, changed):
            self._leave(f"{each.name} keeps the results that it has cached. Call its cache_clear().")

    def commit(self) -> None:
        edit = self._edit
        texts = revisions.texts.setdefault(
            edit["file"], {edit["revision"] - 1: edit["before"] or edit["after"]}
        )
        texts[edit["revision"]] = edit["after"]
        reloaded_at[edit["file"]] = time.time()
        for root in (self._module, *(code for each in self._additions for code in each.codes)):
            for code in syntax.codes_in(root):
                revisions.add(code, edit["revision"], self._predecessors.get(id(code)))
        for action in (*self._actions, *(action for each in self._additions for action in each.actions)):
            action()
        instrumenter.apply_to_functions(self._functions)
        # For tracebacks. Over ssh, the file itself may not have changed.
        lines = [f"{line}\n" for line in edit["after"].split("\n")]
        linecache.cache[self._filename] = len(edit["after"]), None, lines, self._filename

    def _prepare(self, function: FunctionType) -> None:
        code = function.__code__
        if (code.co_name.startswith("<") and code.co_name != "<lambda>") or variants.is_ours(code):
            return None
        pair = self._pair_by_line(code) if self._is_old_known else self._pair_by_name(function)
        new = pair and self._codes.get(syntax.key_of(pair.new))
        if pair is None or new is None:
            if any(unknown_text.do_the_same(code, each) for each in syntax.codes_in(self._module)):
                return None
            return self._leave(
                f"{function.__qualname__}, which was at line {code.co_firstlineno}, keeps its old code, "
                "since nothing in the new text clearly takes its place."
            )
        if not self._is_old_known and not unknown_text.do_the_same(code, new):
            self._changed.add(syntax.key_of(pair.old))
        self._predecessors[id(new)] = code
        if new.co_freevars != code.co_freevars:
            if pair.is_inner:
                return self._leave(
                    f"The existing {pair.name} keeps its old code, since it now needs other variables of "
                    "the function around it."
                )
            return self._to_define_anew.add(pair.new)  # it has gained or lost a `super()`
        if _decorators_of(pair.old) != _decorators_of(pair.new):
            self._leave(f"{pair.name} keeps its old decorators.")
        self._actions.append(partial(setattr, function, "__code__", new))
        if isinstance(pair.old, ast.ClassDef) or isinstance(pair.new, ast.ClassDef):
            return None
        if not self._is_old_known or ast.dump(pair.old.args) != ast.dump(pair.new.args):
            self._prepare_defaults(function, pair.old.args, pair.new.args)
        return None

    def _pair_by_line(self, code: CodeType) -> _Pair | None:
        key = syntax.key_of(code)
        return self._pairs.get(key) if key in self._old_keys and revisions.outdated(code) is None else None

    def _pair_by_name(self, function: FunctionType) -> _Pair | None:
        name = unknown_text.name_of(function)
        found = [each for each in self._pairs.values() if each.name == name]
        return found[0] if len(found) == 1 and function.__code__.co_name != "<lambda>" else None

    def _prepare_defaults(self, function: FunctionType, old: ast.arguments, new: ast.arguments) -> None:
        """Only those that were edited are evaluated again, and of an unknown text the literals."""
        were, (positional, by_keyword) = {**_defaults_in(old)[0], **_defaults_in(old)[1]}, _defaults_in(new)
        known = live.defaults_of(function)

        def value_of(name: str, node: ast.expr) -> Any:
            may_be_edited = not self._is_old_known and isinstance(node, (ast.Constant, ast.UnaryOp))
            if (
                name in known
                and name in were
                and ast.dump(were[name]) == ast.dump(node)
                and not may_be_edited
            ):
                return known[name]
            return eval(compile(ast.Expression(node), self._filename, "eval"), function.__globals__)

        defaults = tuple(value_of(*each) for each in positional.items())
        keywords = {name: value_of(name, node) for name, node in by_keyword.items()}
        self._actions.append(partial(setattr, function, "__defaults__", defaults or None))
        self._actions.append(partial(setattr, function, "__kwdefaults__", keywords or None))
        self._actions.append(partial(revisions.add_defaults, function.__code__, known))

    def _is_running(self, pair: _Pair, frames: list[FrameCopy]) -> bool:
        """Also in a call that began before an earlier reload."""
        before = self._predecessors.get(id(self._codes.get(syntax.key_of(pair.new))))
        lineage = before and revisions.lineage_of(before)
        return any(
            revisions.lineage_of(code) == lineage or self._pair_by_line(code) is pair
            for code in (each.f_code for each in frames)
        )

    def _leave(self, sentence: str) -> None:
        if sentence not in self.result["left_out"]:
            self.result["left_out"].append(sentence)


def _pairs_in(old: ast.AST, new: ast.AST, prefix: str, is_inner: bool) -> Iterator[_Pair]:
    """Namesakes pair up in their order. If their number has changed, only those with one heading do."""
    by_name: dict[str, tuple[list[Definition], list[Definition]]] = defaultdict(lambda: ([], []))
    for side, parent in enumerate((old, new)):
        for each in syntax.definitions_in(parent):
            by_name[syntax.key_of(each)[0]][side].append(each)
    for name, (olds, news) in by_name.items():
        twins = _by_likeness(news) if name == "<lambda>" or len(olds) != len(news) else {}
        for at, each in enumerate(olds):
            twin = (twins.get(ast.dump(each)) or twins.get(syntax.heading_of(each))) if twins else None
            twin = twin or (news[at] if len(olds) == len(news) else None)
            if twin is not None:
                yield _Pair(prefix + name, each, twin, is_inner)
                yield from _pairs_in(
                    each, twin, f"{prefix}{name}.", is_inner or not isinstance(each, ast.ClassDef)
                )


def _by_likeness(namesakes: list[Definition]) -> dict[str, Definition]:
    """By their whole text, and by each heading that only one of them has."""
    headings = list(map(syntax.heading_of, namesakes))
    counts = Counter(headings)
    alone = {heading: each for heading, each in zip(headings, namesakes) if counts[heading] == 1}
    return {**alone, **{ast.dump(each): each for each in namesakes}}


def _is_a_function(pair: _Pair) -> bool:
    return not isinstance(pair.new, ast.ClassDef)


def _has_a_cache(pair: _Pair) -> bool:
    return any("'lru_cache'" in each or "'cache'" in each for each in _decorators_of(pair.old))


def _decorators_of(node: Definition) -> list[str]:
    return list(map(ast.dump, getattr(node, "decorator_list", ())))


def _defaults_in(arguments: ast.arguments) -> tuple[dict[str, ast.expr], dict[str, ast.expr]]:
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    by_keyword = zip(arguments.kwonlyargs, arguments.kw_defaults)
    return (
        dict(zip(names[len(names) - len(arguments.defaults) :], arguments.defaults)),
        {each.arg: node for each, node in by_keyword if node is not None},
    )
