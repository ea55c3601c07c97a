"""Finds what tests/slow/install-tools has installed."""

import importlib.util
import os
import shutil
from pathlib import Path

from support.sandbox import require

TOOLS = Path(os.environ.get("RANKDBG_TEST_TOOLS", Path.home() / ".cache" / "rankdbg-test-tools"))


def program(name):
    return require(shutil.which(name), name)


def conda_program(prefix, name):
    return require(shutil.which(name, path=TOOLS / prefix / "bin"), prefix)


def package(name):
    require(importlib.util.find_spec(name), name)
