import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdbg.common.domain import hit_counts, ranksets
from rankdbg.common.protocol.framing import Decoder, ProtocolError, encode


@given(st.sets(st.integers(0, 300), min_size=1))
def test_a_spelled_set_reads_back(ranks):
    assert ranksets.parse(ranksets.spell(ranks)) == ranks


def test_sets_are_spelled_in_runs():
    assert ranksets.describe([3, 0, 2, 7]) == "ranks 0,2-3,7"
    assert ranksets.describe([2]) == "rank 2"
    assert ranksets.parse(" 0 , 2 - 3") == {0, 2, 3}
    assert ranksets.parse_or_all("all") is None


@pytest.mark.parametrize("text", ["", "a", "3-1", "-1", "1,", "1-2-3", "0-99999999999"])
def test_bad_sets_are_refused(text):
    with pytest.raises(ValueError, match="not a set of ranks"):
        ranksets.parse(text)


@pytest.mark.parametrize(
    ("text", "due"),
    [("3", [3]), ("== 3", [3]), (">4", [5, 6]), (">= 5", [5, 6]), ("%3", [3, 6]), ("<2", [1])],
)
def test_hit_conditions(text, due):
    assert list(filter(hit_counts.parse(text), range(1, 7))) == due


@pytest.mark.parametrize("text", ["x", "%0", ">", "1.5"])
def test_bad_hit_conditions_are_refused(text):
    with pytest.raises(ValueError, match="not a hit count"):
        hit_counts.parse(text)


@given(st.lists(st.dictionaries(st.text(), st.text(st.characters()))), st.integers(1, 40))
def test_messages_survive_any_cut(messages, size):
    data, decoder = b"".join(map(encode, messages)), Decoder()
    assert [m for at in range(0, len(data), size) for m in decoder.feed(data[at : at + size])] == messages


@pytest.mark.parametrize("data", [b"nonsense\n", b"[1]\n", b"[" * 90_000 + b"\n", b"x" * 100_001])
def test_what_is_no_message_is_refused(data):
    with pytest.raises(ProtocolError):
        Decoder(limit=100_000).feed(data)
