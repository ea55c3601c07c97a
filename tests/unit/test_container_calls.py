"""How we read a call of Docker, Podman or pyxis, and what we add to it."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from rankdbg.common.domain.containers import Call, call_of
from rankdbg.common.system import paths
from rankdbg.node.command import injection, unreached
from rankdbg.node.containers import options, pyxis, variables
from rankdbg.node.containers.engine import Engine
from rankdbg.node.relay import file_names

HELP = """
Options:
  -d, --detach                 Run in the background
  -e, --env list               Set variables
      --env-file list          Read variables
  -h, --hostname string        Set the name
  -i, --interactive            Keep stdin open
      --rm                     Remove it afterwards, also with
                               --detach or not
  -t, --tty                    Make a terminal
"""
SRUN_HELP = """
  -l, --label                 label each line
  -N, --nodes=N               how many nodes
      --exclusive[=user]      share no node
      --multi-prog            read the programs from a file
      --container-image=PATH  [pyxis] the image
      --container-mounts=SRC:DST[:FLAGS][,SRC:DST...]
                              [pyxis] the mounts
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("docker run x", Call("docker", [], "run", 1)),
        ("/bin/podman --remote container exec x", Call("podman", ["--remote"], "exec", 3)),
        ("docker -c run -Hunix:///s -D ps", Call("docker", ["-c", "run", "-Hunix:///s", "-D"], "ps", 5)),
        ("apptainer -s exec x", Call("apptainer", ["-s"], "exec", 2)),
        ("docker --version", None),
        ("make run", None),
    ],
)
def test_the_verb_is_found_behind_global_options(line, expected):
    program, *words = line.split()
    assert call_of(program, words) == expected


@pytest.mark.parametrize(
    ("line", "entries", "is_detached"),
    [
        ("--rm -ditePATH=/x -e A --env=B=c -e=D image -e no", ["PATH=/x", "A", "B=c", "D"], True),
        ("--net host -h name --detach=false -- image -d", [], False),
        ("-K1 --env A image", ["A"], False),
        ("-te -d image", ["-d"], False),
    ],
)
def test_options_end_at_the_image(line, entries, is_detached):
    given = options.parse(line.split(), 0, HELP)
    assert (given.target, given.values("--env"), given.is_on("--detach")) == ("image", entries, is_detached)


@pytest.mark.parametrize(
    ("line", "hosts", "expected"),
    [
        ("", {"PYTHONPATH": "/host"}, "/image"),
        ("--env-file FILE", {}, "/file"),
        ("-e PYTHONPATH=/option --env-file FILE", {}, "/option"),
        ("-e PYTHONPATH", {"PYTHONPATH": "/host"}, "/host"),
        ("-e PYTHONPATH", {}, None),
        (f"-e PYTHONPATH=/a:{paths.SITE_FOLDER}", {}, "/a"),
    ],
)
def test_our_folder_extends_the_pythonpath_that_the_container_would_have(tmp_path, line, hosts, expected):
    (tmp_path / "file").write_text("# PYTHONPATH=/no\n  PYTHONPATH=/file\r\n")
    words = [*line.replace("FILE", str(tmp_path / "file")).split(), "image"]
    jobs = injection.environment_with_agent({"PATH": "/usr/bin", **hosts}, str(tmp_path / "agents"))
    engine = SimpleNamespace(name="docker", environment=variables.without_agent(jobs))
    assert engine.environment == {"PATH": "/usr/bin", **hosts}
    theirs = variables.of_the_user(words, options.parse(words, 0, HELP), {"PYTHONPATH": "/image"}, engine)
    ours = variables.with_agent(theirs, "/root", "token")["PYTHONPATH"]
    assert ours.split(":") == ["/root" + paths.SITE_SUFFIX, *filter(None, [expected])]


def test_an_env_file_that_is_a_pipe_is_still_there_for_the_engine():
    source, sink = os.pipe()
    os.write(sink, b"A=b\n")
    os.close(sink)
    words = [f"--env-file=/dev/fd/{source}", "image"]
    assert variables.of_the_user(words, options.parse(words, 0, HELP), {}, None) == {"A": "b"}
    os.close(source)
    with open(int(words[0].rpartition("/")[2])), open(words[0].partition("=")[2]) as copy:
        assert copy.read() == "A=b\n"


@pytest.mark.parametrize(
    ("tool", "answer", "environment", "expected"),
    [
        ("docker", "unix:///var/run/docker.sock\n", {}, None),
        ("docker", "tcp://localhost:2375\n", {}, None),
        ("docker", "ssh://gpu1\n", {}, "ssh://gpu1"),
        ("podman", None, {}, None),
        ("podman", None, {"CONTAINER_HOST": "ssh://gpu1/run/sock"}, "ssh://gpu1/run/sock"),
    ],
)
def test_a_daemon_on_another_machine_is_recognised(monkeypatch, tool, answer, environment, expected):
    monkeypatch.setattr(Engine, "ask", lambda *_: answer)
    assert Engine(tool, Call(tool, [], "run", 1), environment).remote_daemon() == expected


@pytest.mark.parametrize(
    ("line", "has_our_variables", "words"),
    [
        ("sudo -E docker run x", False, 'sudo "$(which rankdbg)" run -- docker run'),
        ("/usr/bin/podman exec x", True, "plain `podman`"),
        ("docker-compose up", True, "docker exec CONTAINER"),
        ("/usr/bin/docker run x", False, None),  # what a shim has become
        ("sudo docker ps", False, None),
        ("/usr/bin/docker logs -f x", True, None),
    ],
)
def test_a_call_that_passes_the_shims_by_is_named(line, has_our_variables, words):
    note = unreached.note_for(line.split(), {"RANKDBG_RELAY": "x"} if has_our_variables else {})
    assert note is None if words is None else words in note


def test_only_paths_of_files_are_renamed():
    message = {
        "stack": [{"file": "/work/a.py", "function": "/work"}, {"file": "/workshop/b.py"}],
        "files": {"/work/a.py": {"namesake": "/work/c/a.py"}},
        "fault": 'File "/work/a.py", line 3 in main',
        "value": "/work/a.py",
    }
    assert file_names.renamed(message, lambda file: file.replace("/work/", "/me/")) == {
        "stack": [{"file": "/me/a.py", "function": "/work"}, {"file": "/workshop/b.py"}],
        "files": {"/me/a.py": {"namesake": "/me/c/a.py"}},
        "fault": 'File "/me/a.py", line 3 in main',
        "value": "/work/a.py",
    }


@pytest.fixture
def under_pyxis(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text(f"#!/bin/sh\necho '{SRUN_HELP}'")
    srun.chmod(0o755)
    environment = {"RANKDBG_JOB": f"login:{tmp_path}"}
    ours = f"{paths.PACKAGE}:{paths.PACKAGE}:ro+nofail+silent,{tmp_path}:{tmp_path}:nofail+silent"
    return lambda line: (pyxis.with_agent(str(srun), line.split(), environment), environment, ours)


def test_pyxis_gets_our_mounts_and_keeps_the_images_pythonpath(under_pyxis):
    options = "-N 2 --container-image=x --container-mounts /me:/work --exclusive -l"
    words, environment, ours = under_pyxis(f"{options} printenv PYTHONPATH RANKDBG_BASH_ENV")
    assert words[:8] == [*options.split(), f"--container-mounts=/me:/work,{ours}"]
    assert json.loads(environment["RANKDBG_MOUNTS"]) == [["/me", "/work"]]
    images = {"PYTHONPATH": "/image", "BASH_ENV": "/theirs", "PATH": os.defpath}
    assert (
        subprocess.check_output(words[8:], env=images, text=True) == f"{paths.SITE_FOLDER}:/image\n/theirs\n"
    )


@pytest.mark.parametrize("rest", ["--unbuf python a.py", "--multi-prog file", "a : -N1 b"])
def test_pyxis_keeps_a_command_that_we_are_unsure_of(under_pyxis, rest):
    words, _, ours = under_pyxis(f"--container-image=x {rest}")
    words.remove(f"--container-mounts={ours}")
    assert words == ["--container-image=x", *rest.split()]
