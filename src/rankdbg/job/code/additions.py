"""What an edit has added to a module or a class: imports, functions, classes, and names for literals."""

from __future__ import annotations
import __future__

import ast
from collections import Counter
from functools import partial
from types import CodeType
from typing import Any, Callable, Container, Iterator

from rankdbg.common.protocol.edits import Reloaded
from rankdbg.job.code import syntax

_NAMED = (*syntax.FUNCTIONS, ast.ClassDef)
_IMPLICIT = ("__module__", "__qualname__", "__firstlineno__", "__static_attributes__", "__classdictcell__")
_IS_MAIN = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)


class Additions:
    """They are run at once, but nothing is bound before `actions` are."""

    def __init__(
        self,
        old: ast.Module,
        new: ast.Module,
        names: dict[str, Any],
        module: CodeType,
        to_define_anew: Container[ast.AST],
        result: Reloaded,
    ) -> None:
        self.actions: list[Callable[[], object]] = []
        self.codes: list[CodeType] = []
        self._names, self._module, self._to_define_anew, self._result = names, module, to_define_anew, result
        before = dict(names)
        try:
            self._add(old.body, new.body, None, "")
            self.actions.append(partial(names.update, _changes(before, names)))
        finally:
            for name in _changes(before, names):
                names.pop(name)
                names.update({name: before[name]} if name in before else {})

    def _add(self, old: list[ast.stmt], new: list[ast.stmt], owner: type | None, prefix: str) -> None:
        old, new = list(self._flat(old)), list(self._flat(new))
        members = self._names if owner is None else vars(owner)
        known = set(map(_outline, old))
        wanted, namesakes = [], _new_namesakes(old, new)
        for each in new:
            if each in self._to_define_anew:
                wanted.append(each)
            elif each not in namesakes and (_outline(each) in known or _is_a_docstring(each)):
                continue
            elif added := self._what_it_adds(each, [] if each in namesakes else old, members):
                wanted.append(each)
                self._tell(self._result["added"], [prefix + name for name in added])
            elif not isinstance(each, syntax.FUNCTIONS):
                where = "at the top level" if owner is None else f"in the body of {prefix[:-1]}"
                self._tell(self._result["left_out"], [f"Line {each.lineno} is {where}, and was not run."])
        if wanted:
            self._run(wanted, owner)
        classes = {each.name: each for each in old if isinstance(each, ast.ClassDef)}
        for each in new:
            kind = members.get(each.name) if isinstance(each, ast.ClassDef) and each.name in classes else None
            if isinstance(each, ast.ClassDef) and isinstance(kind, type):
                self._add(classes[each.name].body, each.body, kind, f"{prefix}{each.name}.")

    def _flat(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for each in body:
            if isinstance(each, ast.If) and ast.dump(each.test) == _IS_MAIN:
                yield from each.body if self._names.get("__name__") == "__main__" else ()
            else:
                yield each

    def _what_it_adds(self, statement: ast.stmt, old: list[ast.stmt], members: Container[str]) -> list[str]:
        """Nothing, if it must not be run."""
        names = names_bound_by(statement)
        if isinstance(statement, _NAMED):
            return [] if any(isinstance(each, _NAMED) and each.name in names for each in old) else names
        return [] if isinstance(statement, ast.Assign) and any(each in members for each in names) else names

    def _run(self, body: list[ast.stmt], owner: type | None) -> None:
        local = self._names
        if owner is not None:  # in a class of the same name, for the sake of `super()` and private names
            (shell,) = syntax.statements(f"class {owner.__name__}(metaclass=maker): pass", body[0].lineno)
            shell.body, body, local = body, [shell], {"maker": _Maker(owner, self.actions)}
        flags = self._module.co_flags & __future__.annotations.compiler_flag
        self.codes.append(syntax.build(ast.Module(body, []), self._module.co_filename, flags))
        exec(self.codes[-1], self._names, local)

    def _tell(self, told: list[str], news: list[str]) -> None:
        told += [each for each in news if each not in told]


class _Maker:
    """A metaclass that makes no class, and gives the body's names to one that exists."""

    def __init__(self, owner: type, actions: list[Callable[[], object]]) -> None:
        self._owner, self._actions = owner, actions

    def __prepare__(self, *_: object) -> dict[str, Any]:
        return dict(vars(self._owner))

    def __call__(self, _name: str, _bases: object, body: dict[str, Any]) -> type:
        if (cell := body.pop("__classcell__", None)) is not None:
            cell.cell_contents = self._owner
        for name, value in _changes(dict(vars(self._owner)), body).items():
            if name not in _IMPLICIT:
                self._actions.append(partial(setattr, self._owner, name, value))
                if hasattr(type(value), "__set_name__"):
                    value.__set_name__(self._owner, name)
        return self._owner


def names_bound_by(statement: ast.stmt) -> list[str]:
    """Empty, unless it is of a kind that can be added."""
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [each.asname or each.name for each in statement.names]
    if isinstance(statement, _NAMED):
        return [statement.name]
    if isinstance(statement, ast.Assign) and _is_a_literal(statement.value):
        names = [getattr(each, "id", "") for each in statement.targets]
        return names if all(names) else []
    return []


def _new_namesakes(old: list[ast.stmt], new: list[ast.stmt]) -> list[ast.stmt]:
    """Decorated ones, such as a property's setter, or one more `_` for `singledispatch`."""
    olds, news = ([each for each in body if isinstance(each, syntax.FUNCTIONS)] for body in (old, new))
    more = Counter(each.name for each in news) - Counter(each.name for each in olds)
    known = set(map(syntax.heading_of, olds))
    return [
        each
        for each in news
        if each.name in more and each.decorator_list and syntax.heading_of(each) not in known
    ]


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {
        name: each for name, each in list(after.items()) if name not in before or before[name] is not each
    }


def _outline(node: Any) -> object:
    """Equal for two statements that differ only inside their functions."""
    if isinstance(node, syntax.FUNCTIONS):
        return node.name, *map(ast.dump, node.decorator_list)
    if isinstance(node, ast.ClassDef):
        return node.name, *map(ast.dump, (*node.decorator_list, *node.bases, *node.keywords))
    if isinstance(node, ast.Lambda):
        return "lambda"
    if isinstance(node, ast.AST):
        return type(node), *(_outline(value) for _, value in ast.iter_fields(node))
    return tuple(map(_outline, node)) if isinstance(node, list) else repr(node)


def _is_a_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_a_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
