"""About ranks that have failed."""

from __future__ import annotations

from collections.abc import Set

from rankdbg.analysis.models import Comparison, Difference
from rankdbg.analysis.snapshot_index import top_of
from rankdbg.analysis.wording import memory
from rankdbg.analysis.wording.error_texts import first_line, in_one_line, shortened
from rankdbg.analysis.wording.phrases import NO_MAJORITY, at, first_few, listed, spot, spot_in, subject, who
from rankdbg.common.formats.snapshots import Cause, Ending
from rankdbg.common.protocol.crashes import EarlierError, Peers, WorkerDeath, Writer
from rankdbg.common.protocol.messages import Frame, NamedStack

_SIGNALS = {"SIGSEGV": "had a segmentation fault (SIGSEGV)", "SIGABRT": "aborted (SIGABRT)"}
_MAX_NAMES = 8
_MAX_LINKS = 3
_MAX_ENDS = 5
_LEAST_GROWTH = 50e6  # in bytes
_MAY_BE_EARLIER = (
    "CUDA reports a kernel's error in a later call, so the faulty line may be an earlier one. "
    "Run with CUDA_LAUNCH_BLOCKING=1 to find it."
)


def failure(ranks: Set[int], cause: Cause, ending: Ending, top: Frame | None, is_exact: bool) -> list[str]:
    verdict = f"{_subject(ranks, ending)} {_deed(cause, ending, len(ranks))}"
    if top is not None:
        link = ", which surfaced" if cause == "device-error" else "" if is_exact else ", and was last seen"
        verdict += f"{link} at {spot(top)}" + (f" in {top['function']}" if top["function"] else "")
    detail = ending["text"].partition(": ")[2]
    # The rest of CUDA's text is the same advice as ours.
    verdict += f": {(first_line if cause == 'device-error' else shortened)(detail)}" if detail else "."
    return [verdict, _MAY_BE_EARLIER if cause == "device-error" else ""]


def parameters(named: list[tuple[frozenset[int], dict[str, str]]]) -> list[str]:
    """For the indices in each set of ranks' message."""
    alike: dict[tuple[str, ...], set[int]] = {}
    for ranks, names in named:
        if names:
            alike.setdefault(tuple(f"{name} ({index})" for index, name in names.items()), set()).update(ranks)
    sentences = [
        f"On {who(ranks)}, {'that is' if len(names) == 1 else 'those are'} {listed(names, _MAX_NAMES)}."
        for names, ranks in alike.items()
    ]
    return first_few(sentences, 3)


def chain(errors: list[EarlierError]) -> list[str]:
    """A long one keeps its root."""
    shown = errors if len(errors) <= _MAX_LINKS else [*errors[: _MAX_LINKS - 1], errors[-1]]
    sentences = []
    for each in shown:
        name, colon, detail = each["text"].partition(": ")
        link = "That was caused by" if each["is_cause"] else "That was raised while handling"
        where = f" from {spot(each['top'])}" if each["top"] else ""
        sentences.append(f"{link} {name}{where}" + (f": {in_one_line(detail)}" if colon else "."))
    if len(shown) < len(errors):
        sentences.insert(-1, f"... {len(errors) - len(shown)} more ...")
    return sentences


def dead_worker(worker: NamedStack, death: WorkerDeath | None) -> str:
    top = top_of(worker["stack"])
    if death is None:
        return f"Its {worker['name']} had crashed at {spot(top)}." if top else ""
    link = "" if death["is_exact"] else ", and was last seen"
    where = f"{link} at {spot_in(top)}" if top else ""
    return " ".join(filter(None, [f"Its {worker['name']} {_end_of(death)}{where}.", _reason_for(death)]))


def writers(writing: list[Writer]) -> list[str]:
    sentences = []
    for path in dict.fromkeys(each["path"] for each in writing):
        alike = [each for each in writing if each["path"] == path]
        if ranks := {each["rank"] for each in alike if "rank" in each}:
            advice = "Put a barrier between the write and the read."
            sentences.append(f"{subject(ranks)} still had {path} open for writing. {advice}")
        else:
            sentences.append(
                f"Process {alike[0]['pid']} ({alike[0]['name']}) still had {path} open for writing."
            )
    return first_few(sentences, 3)


def peers(groups: list[tuple[frozenset[int], Peers]]) -> str:
    told = [
        f"{who(ranks)} {'was' if len(ranks) == 1 else 'were'} "
        + (f"in {each['op']} " if each["op"] else "")
        + f"at {spot_in(each['top'])}"
        for ranks, each in groups
    ]
    more = sum(len(ranks) for ranks, _ in groups[4:])
    return (
        f"At that moment, {'; '.join(told[:4])}{f'; and {more} more elsewhere' * bool(more)}." if told else ""
    )


def different_models(comparison: Comparison, ending: Ending, top: Frame | None) -> list[str]:
    culprits, has_majority, differences = comparison
    what = "another model than the other ranks" if has_majority else "different models"
    return [
        f"{subject(culprits)} built {what}, so DDP failed{at(top)}.",
        *(sentence for each in differences[:3] for sentence in _difference(each)),
        "" if has_majority else NO_MAJORITY,
        f"torch says: {shortened(ending['text'].partition(': ')[2])}",
    ]


def aftermath(followers: list[tuple[frozenset[int], Cause, Ending]]) -> str:
    alike: dict[str, tuple[set[int], Cause, Ending]] = {}
    for ranks, cause, ending in followers:
        alike.setdefault(_deed(cause, ending, 1), (set(), cause, ending))[0].update(ranks)
    told = [
        f"{who(ranks)} {'ended' if cause == 'unknown' else _deed(cause, ending, len(ranks))}"
        for ranks, cause, ending in alike.values()
    ]
    if len(told) > _MAX_ENDS + 1:
        told[_MAX_ENDS:] = [f"and {len(told) - _MAX_ENDS} more"]
    return f"As a result, {'; '.join(told)}." if told else ""


def lost_peer(ranks: Set[int], ending: Ending) -> list[str]:
    return [f"{subject(ranks)} lost a peer, but the evidence names no culprit.", first_line(ending["text"])]


def _subject(ranks: Set[int], ending: Ending) -> str:
    return f"The {ending['helper']}" if "helper" in ending else subject(ranks)


def _deed(cause: Cause, ending: Ending, ranks: int) -> str:
    how, text, was = ending["how"], ending["text"], "was" if ranks == 1 else "were"
    if ending["is_out_of_memory"] or how == "signal":
        return _killed(text, ending["is_out_of_memory"], was)
    if how == "exception":
        return "lost a peer" if cause == "lost-peer" else f"raised {text.partition(':')[0]}"
    deeds = {"exit": f"exited with status {ending['status']}", "timeout": f"timed out after {text}"}
    return deeds.get(how, "died with no exception and no exit status that we could see, as after SIGKILL")


def _end_of(death: WorkerDeath) -> str:
    if death["is_out_of_memory"] or death["signal"]:
        return _killed(death["signal"], death["is_out_of_memory"], "was")
    return "died" if death["status"] is None else f"exited with status {death['status']}"


def _killed(signal: str, is_out_of_memory: bool, was: str) -> str:
    if is_out_of_memory:
        return f"{was} killed by the OOM killer (SIGKILL)"
    return _SIGNALS.get(signal, f"{was} killed by {signal}")


def _reason_for(death: WorkerDeath) -> str:
    if death["signal"] == "SIGBUS":
        return "That usually means that /dev/shm is full."
    if death.get("last_memory"):
        return memory.last_samples(death["last_memory"])
    first, most = death["memory"] or (0, 0)
    if death["signal"] in ("", "SIGKILL") and death["status"] is None and most - first > _LEAST_GROWTH:
        return f"Its memory had grown from {first / 1e6:,.0f} MB to at least {most / 1e6:,.0f} MB."
    return ""


def _difference(difference: Difference) -> list[str]:
    ranks, others, extra, missing, changed = difference
    sentences = [
        f"{subject(ranks, *verb)} {listed(names, _MAX_NAMES)}, unlike {who(others)}."
        for verb, names in ((("has", "have"), extra), (("lacks", "lack"), missing))
        if names
    ]
    shapes = [
        f"{name} is {ours} on {who(ranks)}, and {theirs} on {who(others)}." for name, ours, theirs in changed
    ]
    sentences += first_few(shapes, 4)
    return sentences or [f"{subject(ranks, 'has', 'have')} the parameters of {who(others)} in another order."]
