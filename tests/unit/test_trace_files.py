"""Traces of format 1, as they are stored: whole, cut off, damaged, or not ours. They are never made anew."""

import gzip
import json
import shutil

import pytest

from rankdbg.analysis.diff import grid
from rankdbg.report import charts
from support.sandbox import TESTS
from support.traces import assert_agree, diff, difference, placed

STORED = TESTS / "stored/traces"


@pytest.fixture
def copy(box):
    return shutil.copytree(STORED / "ddp", box.folder / "copy")


def rewrite(file, change):
    records = [change(json.loads(line)) for line in gzip.decompress(file.read_bytes()).splitlines()]
    file.write_bytes(gzip.compress("".join(json.dumps(each) + "\n" for each in records).encode()))


def test_two_layouts_agree_and_their_set_ups_are_listed(box):
    setup = assert_agree(box, STORED / "one", STORED / "ddp", (0, 1))["comparison"]["setup"]
    assert {"topic": "layout", "name": "ranks", "values": ["1", "2"]} in setup


def test_a_difference_is_found_and_its_report_opens_again(box):
    found = difference(box, STORED / "one", STORED / "epsilon")
    assert (placed(found), found["kind"]) == (("different-output", "forward", 0, "blocks.1.norm"), "diff")
    assert "eps is 1e-05" in found["message"]
    assert box.call("diff", STORED / "one", STORED / "epsilon", "--report=page.html").status == 1
    assert found["message"].splitlines()[0] in box.call("why", "page.html").out


def test_a_trace_that_breaks_off_is_compared_as_far_as_it_goes(box, copy):
    last = copy / "step-1.jsonl.gz"
    last.write_bytes(last.read_bytes()[: last.stat().st_size // 2])
    assert "ends in it" in " ".join(assert_agree(box, STORED / "one", copy, [0])["notes"])


def test_keys_and_records_of_a_later_release_are_passed_over(box, copy):
    rewrite(copy / "step-0.jsonl.gz", lambda record: {**record, "new": 1})
    with open(copy / "step-0.jsonl.gz", "ab") as file:
        file.write(gzip.compress(b'{"kind": "new"}\n'))
    assert_agree(box, STORED / "one", copy, (0, 1))


def test_arguments_and_file_names_that_are_no_utf_8_are_read(box, copy):
    odd = {"argument": {"--caf\udce9": "caf\udce9"}}
    rewrite(copy / "common.jsonl.gz", lambda each: {**each, "facts": {**each.get("facts", {}), **odd}})
    setup = assert_agree(box, STORED / "one", copy, (0, 1))["comparison"]["setup"]
    assert {"topic": "argument", "name": "--caf\udce9", "values": [None, "caf\udce9"]} in setup
    assert box.call("diff", STORED / "one", copy).status == 0


@pytest.mark.parametrize(
    ("layers", "name", "row"),
    [(2, "blocks.1.norm", "blocks.1.norm"), (40, "blocks.1.norm", "blocks.1"), (2, "Model", "the model")],
)
def test_the_page_marks_the_row_that_holds_the_first_difference(layers, name, row):
    names = [f"blocks.{at}{part}" for at in range(layers) for part in (".norm", ".linear", "")]
    rows = grid.rows({("forward", each): {0: 0.1} for each in (*names, "")})
    (drawn,) = charts.error_maps(rows, [{"phase": "forward", "name": name, "step": 0}])
    assert [each for each, cells in drawn.rows.items() if cells[0].is_first] == [row]


def test_traces_with_no_step_in_common_cannot_be_compared(box, copy):
    for each in copy.glob("step-*"):
        each.unlink()
    assert "no whole step in common" in diff(box, STORED / "one", copy, 2)["notes"][0]


def with_numbers(text):
    def change(record):
        return (
            {**record, "weights": {**record["weights"], "numbers": text}} if "weights" in record else record
        )

    return lambda copy: rewrite(copy / "step-0.jsonl.gz", change)


DAMAGES = {
    "There is no folder": shutil.rmtree,
    "holds no trace": lambda copy: (copy / "trace.json").unlink(),
    "or not rankdbg's": lambda copy: (copy / "trace.json").write_text('{"traceEvents": []}'),
    "newer than this rankdbg": lambda copy: (copy / "trace.json").write_text('{"rankdbg_trace": 99}'),
    "Cannot read": lambda copy: (copy / "common.jsonl.gz").unlink(),
    "Not a gzipped file": lambda copy: (copy / "step-0.jsonl.gz").write_text("version https://git-lfs"),
    "does not belong": lambda copy: shutil.copy(copy / "step-1.jsonl.gz", copy / "step-0.jsonl.gz"),
    "Expected `int`": lambda copy: rewrite(copy / "step-0.jsonl.gz", lambda each: {**each, "rank": "0"}),
    "step-0.jsonl.gz is damaged": with_numbers("AAAA"),
    "is damaged": with_numbers("A"),
}


@pytest.mark.parametrize("phrase", DAMAGES)
def test_a_damaged_or_foreign_trace_gets_a_clear_error(box, copy, phrase):
    DAMAGES[phrase](copy)
    result = box.call("diff", STORED / "one", "copy")
    assert (result.status, phrase in result.err, "Traceback" in result.err) == (2, True, False), result.err


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--against=nowhere"], "There is no folder nowhere"),
        (["--trace=copy", "--against=copy/"], "would replace"),
        (["--trace-steps=3"], "needs --trace"),
        (["--trace=new", "--trace-steps=first"], "Write it as 0-9"),
        (["--trace=copy/trace.json"], "cannot make the folder"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(box, copy, options, phrase):
    result = box.call("run", *options, "touch", "started")
    assert (phrase in result.err, (box.folder / "started").exists()) == (True, False), result.err
