import pytest
from hypothesis import given
from hypothesis import strategies as st

from sample_tokenizers import (
    BYTE_FALLBACK,
    GPT2,
    METASPACE,
    SMOLLM,
    WORDPIECE,
    ours,
    reference,
    reference_text,
    seeded,
)
from tgi_server.frontend.detokenizer import Detokenizer

texts = st.text(st.sampled_from(" \nahelo,é🦉龘\ufffd") | st.characters(codec="utf-8"), max_size=30)


def pieces(name, ids, context=()):
    detokenizer = Detokenizer(ours(name), context)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("name", [SMOLLM, GPT2, METASPACE, WORDPIECE])
@seeded
@given(data=st.data())
def test_any_ids_decode_to_the_reference_text(name, data):
    size = len(reference(name))
    # The low ids of a byte-level vocabulary are single bytes, which make broken characters.
    ids = data.draw(st.lists(st.integers(0, min(size, 280) - 1) | st.integers(0, size - 1), max_size=20))
    assert "".join(pieces(name, ids)) == reference_text(name, ids)


@pytest.mark.parametrize("name", [SMOLLM, GPT2, BYTE_FALLBACK, METASPACE])
@seeded
@given(text=texts, data=st.data())
def test_prompt_and_answer_join_wherever_they_are_split(name, text, data):
    ids = reference(name).encode(text)
    split = data.draw(st.integers(0, len(ids)))
    prompt = pieces(name, ids[:split])[:-1]
    assert "".join(prompt + pieces(name, ids[split:], ids[:split])) == reference_text(name, ids)


@pytest.mark.parametrize("name", [SMOLLM, GPT2, BYTE_FALLBACK])
def test_a_character_is_emitted_with_its_last_token(name):
    ids = reference(name).encode("🦉龘🦉")
    result = pieces(name, ids)
    assert [piece for piece in result if piece] == ["🦉", "龘", "🦉"]
    assert result[-2:] == ["🦉", ""]
    assert pieces(name, ids[:-1])[-1] == "\ufffd"


@pytest.mark.parametrize("name", [BYTE_FALLBACK, METASPACE])
def test_a_word_keeps_its_space_except_at_the_start(name):
    start, *hello = reference(name).encode("hello")
    assert "".join(pieces(name, hello, [start, *hello])) == " hello"
    assert "".join(pieces(name, hello, [start, *hello, *[2] * 8])) == " hello"
    assert "".join(pieces(name, hello, [start])) == "hello"


def test_invalid_bytes_are_emitted_at_once():
    continuation_byte = reference(GPT2).encode("🦉")[-1]
    assert pieces(GPT2, [continuation_byte] * 50) == ["\ufffd"] * 50 + [""]


@pytest.mark.parametrize("name", [GPT2, BYTE_FALLBACK, METASPACE, WORDPIECE])
def test_an_id_of_the_padded_vocabulary_adds_nothing(name):
    assert pieces(name, [len(reference(name)) + 5]) == ["", ""]
