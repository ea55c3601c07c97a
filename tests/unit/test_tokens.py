import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rankdbg.job.values import tokens


class PreTrainedTokenizerBase:
    def __len__(self):
        return 26

    def decode(self, ids):
        return "".join(chr(ord("a") + each) for each in ids)


class Letters(type("Backend", (PreTrainedTokenizerBase,), {})):
    pass


@pytest.fixture
def _with_a_tokenizer(monkeypatch):
    module = SimpleNamespace(PreTrainedTokenizerBase=PreTrainedTokenizerBase, tokenizer=Letters())
    monkeypatch.setitem(sys.modules, "transformers.tokenization_utils_base", module)


@pytest.mark.usefixtures("_with_a_tokenizer")
def test_finding_the_tokenizer_does_not_fail_a_thread_that_builds_a_tuple():
    """A tuple cannot grow while anything else refers to it, as the collector's list of objects does."""
    is_done = threading.Event()

    def build():
        while not is_done.is_set():
            tuple(each for each in range(10_000))

    with ThreadPoolExecutor() as pool:
        building = pool.submit(build)
        try:
            decoded = [tokens.decode([7, 8, 26]) for _ in range(5)][-1]
        finally:
            is_done.set()
    building.result()
    assert (decoded["tokenizer"], decoded["sequences"]) == ("Letters", [[("hi<no token 26>", False)]])
