from hypothesis import given
from hypothesis import strategies as st

from sample_tokenizers import seeded
from tgi_server.frontend.detokenizer import StopMatcher


def text_before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return None


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=10),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_releases_exactly_what_cannot_be_part_of_a_stop(pieces, stops):
    matcher, seen, released = StopMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        released += matcher.push(piece)
        expected = text_before_first_stop(seen, stops)
        assert bool(matcher.matched) == (expected is not None)
        if matcher.matched:
            assert released + matcher.flush() == expected
            return
        held = next(seen[i:] for i in range(len(seen) + 1) if any(s.startswith(seen[i:]) for s in stops))
        assert released + held == seen
    assert released + matcher.flush() == seen


def test_a_partial_match_that_fails_is_released():
    matcher = StopMatcher(["aab"])
    released = [matcher.push(piece) for piece in ["xa", "a", "a", "c", "aa", "by"]]
    assert released == ["x", "", "a", "aac", "", ""]
    assert matcher.matched
