import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.formats.stops import StopMatcher


def run(pieces, stops, include_stop=False):
    matcher = StopMatcher(stops, include_stop)
    text = ""
    for piece in pieces:
        text += matcher.feed(piece)
        if matcher.matched:
            break
    return text + matcher.flush(), matcher.matched


# Field case 11
@pytest.mark.parametrize("stops", [["|", ";"], [";", "|"]])
def test_position_in_the_text_wins_over_order_in_the_list(stops):
    assert run(["a;b|c"], stops) == ("a", ";")


def test_only_a_possible_start_of_a_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.feed(piece) for piece in ["an E", "N", "EN", "Tx", "EN"]] == ["an ", "", "EN", "ENTx", ""]
    assert matcher.flush() == "EN"


def test_a_stop_counts_only_if_it_ends_while_armed():
    matcher = StopMatcher(["ab"])
    assert matcher.feed("ab a", armed=False) == "ab "
    assert (matcher.feed("b"), matcher.matched) == ("", "ab")


def test_an_empty_stop_matches_nothing():
    assert run(["abc"], [""]) == ("abc", None)


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_any_split_stops_where_reading_by_character_would(pieces, stops, include_stop):
    text = "".join(pieces)
    expected = text, None
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            expected = text[: end if include_stop else end - len(stop)], stop
            break
    assert run(pieces, stops, include_stop) == expected
