"""Each parser that we wrote either understands its input or refuses it with its own error."""

import contextlib
import json
import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankdbg.api import locations
from rankdbg.common.domain import hit_counts, ranksets
from rankdbg.common.formats import crash_buffer, recording, redaction
from rankdbg.common.protocol.framing import Decoder, ProtocolError
from rankdbg.dryrun import inert
from rankdbg.errors import UsageError
from rankdbg.frontends.console import interpreter
from rankdbg.frontends.dap import protocol
from rankdbg.frontends.ide import entry, lint
from rankdbg.frontends.ide.launchjson import LaunchFile
from rankdbg.node.relay import tickets
from rankdbg.node.slurm import slurm, submission
from rankdbg.report import files

with_a_folder = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


def objects_with(*keys):
    return st.dictionaries(st.sampled_from(keys), json_values)


@given(made_of("1", "-", ",", "%", ">=", ":", " if ", "a.py", ".", "²", "٣", "all", "b ", "!"))
def test_what_people_type(text):
    with contextlib.suppress(ValueError):
        assert ranksets.parse(ranksets.spell(ranksets.parse(text))) == ranksets.parse(text)
    with contextlib.suppress(ValueError):
        assert hit_counts.parse(text)(1) in (True, False)
    with contextlib.suppress(UsageError):
        assert locations.parse(text).keys() & {"line", "function"}
    assert interpreter.parse(text)[1] in text
    assert redaction.scrub(text, {}) == text


@given(st.binary() | made_of("Content-Length:", " ", "9", "\r\n", "{", "}", '"', "\n").map(str.encode))
def test_framing(data):
    with contextlib.suppress(ProtocolError):
        assert all(isinstance(message, dict) for message in Decoder().feed(data))
    with contextlib.suppress(ProtocolError):
        assert protocol._content_length(data) >= 0


@with_a_folder
@given(
    made_of(
        "{",
        "}",
        "[",
        "]",
        ",",
        '"configurations"',
        ":",
        "//",
        "/*",
        "*/",
        "\n",
        '"a"',
        "{}",
        '{"configurations":[',
        "]}",
    )
)
def test_launch_json(tmp_path, text):
    path = tmp_path / "launch.json"
    path.write_bytes(text.encode())
    try:
        file = LaunchFile(path)
    except UsageError:
        return
    before = file.entries
    file.append({"name": "new"})
    file.save()
    assert LaunchFile(path).entries == [*before, {"name": "new"}]


@with_a_folder
@given(objects_with("command", "module", "program", "args", "env", "cwd", "python", "options", "envFile"))
def test_launch_entries(tmp_path, fields):
    with contextlib.suppress(UsageError):
        assert all(isinstance(word, str) for word in entry.read(fields)["command"])
    assert all(flaw.fix for flaw in lint.flaws_in({"type": "debugpy", **fields}, tmp_path))


@with_a_folder
@given(objects_with("format", "findings", "snapshot", "port", "secret") | json_values)
def test_reports_and_tickets(tmp_path, content):
    (tmp_path / "file").write_text(json.dumps(content))
    with contextlib.suppress(UsageError):
        assert files.load(str(tmp_path / "file"))["format"] == 1
    with contextlib.suppress(UsageError):
        assert tickets.load(str(tmp_path / "file"))["secret"]


@with_a_folder
@given(st.integers(0, 400), st.binary(max_size=30), st.booleans())
def test_a_damaged_recording_gives_only_what_was_written(tmp_path, at, damage, is_cut):
    path = tmp_path / "rank-0.rec"
    path.unlink(missing_ok=True)
    writer = recording.Writer(10**6, print)
    writer.open(str(tmp_path), 0)
    for number in range(8):
        writer.write(recording.EVENT, {"channel": "c"}, [memoryview(bytes([number]) * 9)])
    writer.stop()
    data = path.read_bytes()
    path.write_bytes(data[:at] + damage + (b"" if is_cut else data[at + len(damage) :]))
    with contextlib.suppress(UsageError):
        reader = recording.Reader(str(path))
        for found in iter(lambda: reader.take("c"), None):
            assert reader.payload(found) in [None, *(bytes([number]) * 9 for number in range(8))]
        os.close(reader._file)


@with_a_folder
@given(made_of("\t", "1", "\0", "(", ")", "1\ta\tb\tc\t"), st.integers(0, 2))
def test_a_torn_crash_buffer(tmp_path, text, slot):
    with open(tmp_path / "box", "wb+", buffering=0) as file, contextlib.suppress(ValueError):
        file.write(bytes(512 * slot) + text.encode())
        assert crash_buffer.read(file.fileno()).keys() == {"place", "ops", "fault"}


@given(
    made_of(
        "JobId=1 ",
        "JobState=",
        "RUNNING",
        "\n",
        "TimeLimit=",
        "1-",
        "00:",
        "StdOut=",
        " ",
        "ALL",
        ",",
        "PYTHONPATH=",
    )
)
def test_slurms_words(text):
    assert all(slurm.view_of(record)["number"] == record["JobId"] for record in slurm.parse(text))
    assert submission.with_our_variables(text).count("RANKDBG_JOB") <= 1


@with_a_folder
@given(
    made_of(
        "A=",
        "echo ",
        "python ",
        "touch x",
        ">x",
        "$(",
        "`",
        ")",
        "'",
        '"',
        "\\",
        "\n",
        ";",
        "#",
        " ",
        "${A:-",
        "}",
        "$A",
    )
)
def test_a_script_that_is_called_inert_changes_nothing(tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    if "\0" not in script and inert.first_unproven_line(script) is None:
        inert.run(script, "go.sh", [], {"PATH": os.defpath})
        assert not os.listdir()
