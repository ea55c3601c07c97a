import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdbg.common.domain.roots import Roots
from rankdbg.frontends.console.reply import plain, text
from rankdbg.job.values import rendering

plain_data = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=12,
)


@given(plain_data)
def test_plain_data_reads_as_its_repr(value):
    assert rendering.render(value, rendering.LONG) == repr(value)
    assert eval(rendering.render(value, rendering.LONG, pretty=True)) == value


def test_a_huge_or_endless_value_gives_a_short_text():
    endless = [1]
    endless.append(endless)
    assert rendering.render(endless) == "[1, [...]]"
    assert len(rendering.render([list(range(1000))] * 1000)) < 2 * rendering.SHORT


def test_what_a_signals_handler_raises_is_not_taken_for_a_changed_container():
    class Signalled:
        def __repr__(self):
            signal.raise_signal(signal.SIGUSR1)

    def handler(number, frame):
        raise RuntimeError("a worker has died")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(RuntimeError, match="a worker has died"):
            rendering.render([Signalled()], rendering.LONG)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_jobs_text_is_neither_markup_nor_terminal_control():
    assert plain([text("[red]\x1b[2J:smile:")]) == r"[red]\x1b[2J:smile:"


def test_paths_map_both_ways_also_from_windows():
    paths = Roots([("C:\\code\\", "/srv/app")])
    assert paths.to_job("c:\\code\\pkg\\a.py") == "/srv/app/pkg/a.py"
    assert paths.to_user("/srv/app/pkg/b.py") == "C:\\code\\pkg\\b.py"
    assert paths.to_user("/srv/apple/b.py") is None
