"""Traces a NaN or an Inf back along the trail, and tells what made it."""

from __future__ import annotations

import dis
from types import CodeType, SimpleNamespace
from typing import Any, Iterator, NamedTuple

from rankdbg.common.protocol.messages import Place
from rankdbg.job.integrations.torch.checks import flaws
from rankdbg.job.integrations.torch.checks.flaws import flaw_in
from rankdbg.job.integrations.torch.checks.nan.births import Birth
from rankdbg.job.integrations.torch.checks.nan.trail import Note, Seen, Trail, is_infinite
from rankdbg.job.integrations.torch.raw import dtype_of
from rankdbg.job.integrations.torch.training import Training
from rankdbg.job.runtime.frames import is_user, place_in

_MAX_ARGUMENTS = 4
_NAMES = {"__setitem__": "an assignment", "__getitem__": "indexing", "__rdiv__": "div", "__rpow__": "pow"}


class Origin(NamedTuple):
    flaw: str
    where: str  # it shows, such as "the loss"
    places: list[Place | None]
    maker: str = ""  # the operation, in words that are the same on each rank
    details: str = ""
    values: SimpleNamespace | None = None  # for expressions at the stop


class Origins:
    """Used once, when a flaw has shown. So it may take its time, and wait for a device."""

    def __init__(self, training: Training, trail: Trail, last_call: object) -> None:
        self._training = training
        self._model_inputs = trail.model_inputs
        self._notes = [each for each in trail.notes_until(last_call) if each.flaw]
        self._modules, self._parameters = training.names(of_modules=True), training.names()

    def in_forward(self, addresses: list[int], otherwise: Origin | None = None) -> Origin | None:
        """Of a flaw in the tensors at `addresses`. `otherwise` says where it shows, if in no module."""
        end = len(self._notes)
        last = self._producer(addresses, end) or self._first_module(end)
        path = self._path_to(last) if last else []
        culprit = _culprit_on(path)
        shown = self._where_it_shows(culprit) or otherwise
        if shown is None or culprit is None:
            return shown
        details = [*_course(path, culprit), *self._statistics(culprit)]
        maker = self._maker(culprit, shown) if culprit.name else ""
        places = [_place(culprit) if culprit.name else None, *shown.places]
        return Origin(shown.flaw, shown.where, places, maker, "\n".join(details), self._values(culprit))

    def in_backward(self, shown: Origin, suspects: list[Birth]) -> Origin:
        birth, note = suspects[0], suspects[0].note
        maker = f"the backward of {self._call(note)} made {_pronoun(birth.flaw, shown)}"
        details, places = [], [_place(note)]
        flawed = [each.address for each in note.inputs if each.flaw]
        if source := self._producer(flawed, len(self._notes)):
            source = self._path_to(source)[0]
            details.append(f"The {source.flaw} in its input comes from {self._call(source)}.")
            places.append(_place(source))
        if note.flaw:
            details.append(f"Its result had {note.flaw} in forward. Masking that does not mend the gradient.")
        if birth.was_harmless:
            details.append("It did so in the step before too, with no harm, so the cause may lie elsewhere.")
        others = {self._call(each.note) for each in suspects if not each.was_harmless} - {self._call(note)}
        details += [
            f"The backward of {each} made one too, so it may be the cause." for each in sorted(others)[:2]
        ]
        details += self._statistics(note)
        details += [f"The gradient of its result: {_describe(each)}." for each in birth.arriving[:1]]
        values = self._values(note)
        values.gradient = next((each.tensor for each in birth.arriving), None)
        return Origin(shown.flaw, shown.where, [*places, *shown.places], maker, "\n".join(details), values)

    def in_a_gradient(self, parameters: list[Any], place: Place | None) -> Origin | None:
        # The last in the model is the first that backward reaches.
        for parameter in reversed(parameters):
            if flaw := flaw_in([parameter.grad]):
                name = self._parameters.get(id(parameter), "a parameter")
                return Origin(flaw, f"the gradient of {name}", [place])
        return None

    def _producer(self, addresses: list[int], end: int) -> Note | None:
        earlier = reversed(self._notes[:end])
        return next(
            (note for note in earlier if any(each.address in addresses for each in note.outputs)), None
        )

    def _first_module(self, end: int, start: int = 0) -> Note | None:
        """-Inf alone does not count: an attention mask is made of it."""
        return next((each for each in self._notes[start:end] if not each.name and each.flaw != "-Inf"), None)

    def _path_to(self, last: Note) -> list[Note]:
        """The calls through which the flaw came, from the first."""
        path = [last]
        while (earlier := self._before(path[-1])) is not None:
            path.append(earlier)
        return path[::-1]

    def _before(self, note: Note) -> Note | None:
        end = self._notes.index(note)
        # A module may return what a call inside it has made.
        if not note.name and (inner := self._producer([each.address for each in note.outputs], end)):
            return inner
        worst = flaws.worst(each.flaw for each in note.inputs)
        given = [each.address for each in note.inputs if worst and each.flaw == worst]
        # Between a library's modules, nothing is noted.
        is_unexplained = not note.name and worst in ("", "-Inf")
        return (self._first_module(end) if is_unexplained else None) or (
            self._producer(given, end) or (self._first_module(end) if given else None)
        )

    def _where_it_shows(self, culprit: Note | None) -> Origin | None:
        for module, tensors, place in self._model_inputs:
            flaw = flaw_in(tensors)
            if flaw and (flaw != "-Inf" or (culprit and culprit.flaw == flaw and self._is_early(culprit))):
                return Origin(flaw, f"the input of {self._label(module)}", [place])
        note = self._first_module(len(self._notes), self._notes.index(culprit) if culprit else 0)
        if note is None:
            return None
        places = [_place(note), self._model_inputs[0][2] if self._model_inputs else None]
        label, given = self._label(note.module), flaws.worst(each.flaw for each in note.inputs)
        if given not in ("", "-Inf"):
            by = "" if culprit and culprit.name else ", made by the code before it"
            return Origin(given, f"the input of {label}{by}", places)
        spoilt = [name for name, each in self._weights(note.module).items() if flaw_in([each])]
        forward = getattr(type(note.module).forward, "__code__", note.code)
        cause = f", whose {spoilt[0]} is not finite" if spoilt else ""
        places.append(None if culprit and culprit.name else _users_place_at(forward, len(forward.co_code)))
        return Origin(note.flaw, f"the output of {label}{cause}", places)

    def _is_early(self, note: Note) -> bool:
        """Whether a model was given its very output."""
        given = {Seen(each, keeps=False).address for _, tensors, _ in self._model_inputs for each in tensors}
        return any(each.address in given for each in note.outputs)

    def _maker(self, note: Note, shown: Origin) -> str:
        for key, each in note.arguments.items():
            if isinstance(each, Seen) and each.flaw not in ("", "-Inf"):
                return f"{self._call(note)} was given it in {self._argument(key, each)}"
        return f"{self._call(note)} made {_pronoun(note.flaw, shown)}"

    def _call(self, note: Note) -> str:
        name = _name_of(note) if note.name else self._label(note.module)
        return f"{name}{_at(note)}"

    def _argument(self, key: int | str, value: object) -> str:
        name = self._parameters.get(value.identity) if isinstance(value, Seen) else None
        return f"argument {key}" + (f" ({name})" if name else "")

    def _statistics(self, note: Note) -> Iterator[str]:
        callee = _name_of(note) if note.name else self._label(note.module)
        for key, each in list(note.arguments.items())[:_MAX_ARGUMENTS]:
            text, argument = _describe(each) if isinstance(each, Seen) else each, self._argument(key, each)
            yield f"A{argument[1:]} of {callee}: {text}."
        if "softmax" in callee.lower() and (rows := _rows_of_minus_infinity(note)):
            yield f"It is all -Inf in {rows} of its rows, as after a mask that hides everything."
        for module in self._owners(note):
            if largest := _largest_among(self._weights(module)):
                yield f"The weights of {self._label(module)} {largest}."
                break

    def _owners(self, note: Note) -> list[Any]:
        """From the innermost. A loss belongs to the model."""
        models = [module for module, _, _ in self._model_inputs]
        return [each for each in (note.module, *models) if each is not None]

    def _weights(self, module: Any) -> dict[str, Any]:
        return {self._parameters.get(id(each), name): each for name, each in module.named_parameters()}

    def _values(self, note: Note) -> SimpleNamespace:
        return SimpleNamespace(
            inputs=[each.tensor if isinstance(each, Seen) else each for each in note.arguments.values()],
            output=next((each.tensor for each in note.outputs), None),
            module=note.module,
            weights=next(filter(None, map(self._weights, self._owners(note))), {}),
        )

    def _label(self, module: Any) -> str:
        name = self._modules.get(id(module))
        kind = type(module.module if module in self._training.ddps else module).__name__
        return f"{name} ({kind})" if name else kind


def _culprit_on(path: list[Note]) -> Note | None:
    """The first, unless that is an infinity which was put there on purpose, as by `masked_fill`."""
    if not path:
        return None
    first = path[0]
    is_given = any(map(is_infinite, first.arguments.values())) or any(each.flaw for each in first.inputs)
    is_constant = not first.inputs or not first.name
    if first.flaw == "-Inf" and (is_given or is_constant):
        return next((each for each in path if each.flaw != "-Inf"), first)
    return first


def _course(path: list[Note], culprit: Note) -> Iterator[str]:
    if culprit is not path[0] and path[0].name:
        yield f"The -Inf in its input comes from {_name_of(path[0])}{_at(path[0])}."
    turn = next((each for each in path if each.flaw == "NaN"), culprit)
    if turn is not culprit and turn.name:
        yield f"That became a NaN in {_name_of(turn)}{_at(turn)}."


def _pronoun(flaw: str, shown: Origin) -> str:
    return "it" if flaw == shown.flaw else flaw


def _name_of(note: Note) -> str:
    return _NAMES.get(note.name) or (note.name.strip("_") if note.name.startswith("__") else note.name)


def _at(note: Note) -> str:
    place = _place(note)
    return f" at {place['file'].rpartition('/')[2]}:{place['line']}" if place else ""


def _describe(seen: Seen) -> str:
    parts, tensor = [f"{list(seen.shape)} {dtype_of(seen)}"], seen.tensor
    if tensor is None:
        low, high = (each.item() for each in seen.bounds) if seen.bounds else (None, None)
        known = (
            "since changed" if low is None else "with NaN" if low != low else f"min {low:.4g}, max {high:.4g}"
        )
        return f"{parts[0]}, {known}"
    finite = tensor[tensor.isfinite()].float()
    if finite.numel():
        parts += [f"{name} {getattr(finite, name)().item():.4g}" for name in ("min", "max", "mean")]
    counts = {
        "zeros": tensor == 0,
        "NaN": tensor.isnan(),
        "Inf": tensor.isposinf(),
        "-Inf": tensor.isneginf(),
    }
    parts += [f"{count} {name}" for name, each in counts.items() if (count := int(each.sum()))]
    return ", ".join("1 zero" if each == "1 zeros" else each for each in parts)


def _rows_of_minus_infinity(note: Note) -> int:
    tensor = note.inputs[0].tensor if note.inputs else None
    dimension = note.arguments.get("dim", note.arguments.get(2, getattr(note.module, "dim", None)))
    is_known = tensor is not None and isinstance(dimension, int) and -tensor.dim() <= dimension < tensor.dim()
    return int(tensor.isneginf().all(dimension).sum()) if is_known and tensor is not None else 0


def _largest_among(weights: dict[str, Any]) -> str:
    sizes = {}
    for name, weight in weights.items():
        bounds = flaws.bounds(flaws.floats_in([weight]))
        if flaw := flaw_in(bounds):
            return f"have {flaw}, first in {name}"
        sizes[name] = max((abs(each.item()) for each in bounds), default=0.0)
    name = max(sizes, key=sizes.__getitem__, default="")
    return name and f"are finite, and at most {sizes[name]:.4g} in size ({name})"


def _place(note: Note) -> Place | None:
    return _users_place_at(note.code, note.offset)


def _users_place_at(code: CodeType, offset: int) -> Place | None:
    lines = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    if not (lines and is_user(code.co_filename)):
        return None
    return place_in(code, lines[-1])
