import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from sample_tokenizers import BYTE_FALLBACK, GPT2, SMOLLM, files, ours, reference, seeded
from tgi_server.frontend.tokenizer import TextTokenizer


@pytest.mark.parametrize("name", [SMOLLM, GPT2, BYTE_FALLBACK])
@seeded
@given(text=st.text(max_size=40))
def test_ids_equal_the_reference_and_spans_slice_the_bytes(name, text):
    spans = ours(name).spans(text)
    assert ours(name).encode(text) == reference(name).encode(text) == [span.id for span in spans]
    assert all(text.encode()[span.start : span.stop].decode() == span.text for span in spans)


def test_the_padding_and_truncation_of_a_tokenizer_file_are_dropped():
    backend = Tokenizer.from_str(files(BYTE_FALLBACK).tokenizer_json)
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    text = "hello hello hello"
    assert TextTokenizer(backend.to_str()).encode(text) == reference(BYTE_FALLBACK).encode(text)


def test_a_special_token_has_its_text():
    assert ours(SMOLLM).token_text(reference(SMOLLM).eos_token_id) == "<|im_end|>"
