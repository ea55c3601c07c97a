import json
import re
import typing

import pytest

from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.formats import snapshots
from rankdbg.errors import UsageError
from rankdbg.report import files
from support.evidence import ending, frame, snapshot, wait, waiter
from support.sandbox import TESTS

STORED = json.loads((TESTS / "stored/report.json").read_text())


@pytest.fixture
def load(tmp_path):
    def load(report, encoding="utf-8"):
        (tmp_path / "report.json").write_text(json.dumps(report), encoding)
        return files.load(str(tmp_path / "report.json"))

    return load


def test_an_old_finding_keeps_its_words_and_gains_its_cause(load):
    assert load(STORED)["findings"] == [{**STORED["findings"][0], "cause": "op-mismatch"}]
    assert load({**STORED, "snapshot": None})["findings"][0]["cause"] == "unknown"


def test_notes_are_kept(load):
    report = load({**STORED, "notes": ["Rank 1 is slow."]})
    assert (report["notes"], report["note_codes"]) == (["Rank 1 is slow."], ["unknown"])


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_a_report_comes_back_as_it_was_saved(tmp_path, name):
    odd_name = {**frame(3), "file": "/job\udcff</script>.py"}
    slow = snapshots.cohort(ranks="1", is_moving=True, stack=[odd_name], device="idle")
    report = diagnose(snapshot(waiter("0", wait(on_device=True, batch=[wait(seq=2)])), slow))
    files.save(report, str(tmp_path / name))
    assert files.load(str(tmp_path / name)) == report
    assert report["note_codes"] == ["slow-rank"]


def test_what_a_later_release_has_added_is_kept(load):
    later = {**STORED["findings"][0], "kind": "slow", "cause": "input", "phase": "forward"}
    report = load({**STORED, "findings": [later], "snapshot": {**STORED["snapshot"], "memory": [1]}})
    assert (report["findings"], report["snapshot"]["memory"]) == ([later], [1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_powershell_has_redirected(load, encoding):
    assert load(STORED, encoding) == load(STORED)


def crash(**scene):
    scene = {"peers": [], "writers": [], "models": [], **scene}
    return {"ending": {**ending("exception", "KeyError: 1"), "scene": scene}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"progress": {"0:0:2": "2"}}, "$.snapshot.cohorts[0].progress"),
        ({"stack": [{"file": "a.py"}]}, "missing required field `line`"),
        ({"ranks": "1-"}, "'1-' is not a set of ranks"),
        (crash(peers=[{"ranks": "x", "top": frame(1), "op": ""}]), "'x' is not a set of ranks"),
        (crash(memory=[{"ranks": "x", "pools": [], "batch": []}]), "'x' is not a set of ranks"),
        (crash(models=[{"ranks": "x", "parameters": {}}] * 2), "'x' is not a set of ranks"),
    ],
)
def test_damage_is_named(load, change, words):
    cohorts = [{**STORED["snapshot"]["cohorts"][0], **change}]
    with pytest.raises(UsageError, match=re.escape(words)):
        load({**STORED, "snapshot": {**STORED["snapshot"], "cohorts": cohorts}})


def test_the_manual_names_every_code_and_every_key_of_a_snapshot():
    records = (snapshots.Report, snapshots.Finding, snapshots.Snapshot, snapshots.Cohort, snapshots.Ending)
    names = {
        key for record in (*records, snapshots.Wait, snapshots.LoggedOp) for key in record.__annotations__
    }
    names |= {*typing.get_args(snapshots.Cause), *typing.get_args(snapshots.NoteCode)}
    manual = "".join((TESTS.parent / "docs" / page).read_text() for page in ("why.md", "reports.md"))
    assert names <= set(re.findall("`([^`\n]+)`", manual))


def test_a_report_is_shown_in_a_locale_that_lacks_its_characters(box):
    run = box.rankdbg("why", TESTS / "stored/report.json", env={"PYTHONIOENCODING": "ascii"})
    assert (run.status, run.err) == (0, "")
    assert "\\u2260" in run.out
