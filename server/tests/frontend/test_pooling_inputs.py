import functools

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from references import SMOLLM
from tgi_server.frontend.pooling.inputs import InputEncoder, InputOptions, Wording
from tgi_server.protocol.errors import ContextLengthError, ValidationError
from tgi_server.protocol.pooling import PoolingInfo

# BERT's template has type ids, MPNet's has two tokens between the texts, and SmolLM's has nothing.
BERT, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
LIMIT = 24
WORDS = ["a", " The", " unbelievable", " é", "\n", " 灯台", "[SEP]", "</s>", " ", "🙂"]
texts = st.lists(st.sampled_from(WORDS), max_size=30).map(lambda words: "".join(["A", *words]))


@functools.cache
def reference(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


@functools.cache
def encoder(model=BERT, prompt=None, **fields):
    tokenizer = reference(model)
    fields = {"vocab_size": tokenizer.get_vocab_size(), "max_tokens": LIMIT} | fields
    prompts = {"query": prompt} if prompt else {}
    return InputEncoder(
        "embed", PoolingInfo(model_id=model, tokenizer_json=tokenizer.to_str(), prompts=prompts, **fields)
    )


def encode(encoder, *inputs, **options):
    return encoder.encode(inputs, InputOptions(**options), Wording("Input {}"))


@pytest.mark.parametrize("model", [BERT, MPNET, SMOLLM])
@settings(max_examples=60)
@given(st.lists(texts, min_size=1, max_size=2), st.integers(6, LIMIT), st.sampled_from(["left", "right"]))
@example(["a " * 20, "b " * 20], 10, "right")
@example(["a " * 21, "b " * 20], 10, "right")
@example(["a " * 3, "b " * 20], 11, "left")
def test_ids_and_type_ids_equal_the_tokenizers_own_truncation(model, parts, length, side):
    [ours] = encode(encoder(model), parts, truncate=length, truncation_side=side)
    reference(model).enable_truncation(length, direction=side)
    theirs = reference(model).encode(*parts)
    assert list(ours.ids) == theirs.ids
    assert list(ours.pooling.type_ids or bytes(len(ours.ids))) == theirs.type_ids


def test_a_long_input_is_refused_with_its_index_and_counts():
    fitting = [("a " * (LIMIT - 2),)] * 300
    assert {len(each.ids) for each in encode(encoder(), *fitting)} == {LIMIT}
    with pytest.raises(ContextLengthError, match=f"Input 300 must have at most {LIMIT} tokens. Given: 25"):
        encode(encoder(), *fitting, ("a " * (LIMIT - 1),))


def test_a_huge_input_is_refused_from_its_start():
    with pytest.raises(ContextLengthError, match=r"Input 1 .* Given: more than 3\d{4}\."):
        encode(encoder(), ("a", "b"), ("a", "b " * 5_000_000))


def test_a_prompt_goes_before_the_first_text_and_may_be_left_out_of_the_embedding():
    skipping = encoder(prompt="find this: ", default_prompt_name="query", pools_prompt=False)
    [plain], [prompted] = encode(encoder(), ("find this: a", "b")), encode(skipping, ("a", "b"))
    assert prompted.ids == plain.ids
    assert (plain.pooling.skipped_tokens, prompted.pooling.skipped_tokens) == (0, 4)
    with pytest.raises(ValidationError, match="one of the model's prompts: query"):
        encode(skipping, ("a",), prompt_name="passage")


def test_lowercasing_leaves_special_tokens_alone():
    [lowered] = encode(encoder(SMOLLM, lowercases=True), ("The END<|im_end|>",))
    assert [lowered] == encode(encoder(SMOLLM), ("the end<|im_end|>",))


def test_token_ids_keep_their_special_tokens_when_they_are_cut():
    [whole] = encode(encoder(), (text := "one two three four five six",))
    assert encode(encoder(), (whole.ids,), truncate=5) == encode(encoder(), (text,), truncate=5)


@pytest.mark.parametrize(
    ("model", "given", "options", "message"),
    [
        (BERT, [9906, 1917], {"checks_ids": True}, "check_embedding_ctx_length=False"),
        (SMOLLM, [9906, 1917], {"checks_ids": True}, "check_embedding_ctx_length=False"),
        (BERT, [101, 30522, 102], {}, "ids from 0 to 30521. Given: 30522"),
        (BERT, [-1], {}, "Given: -1"),
        (BERT, [], {"checks_ids": True}, "cannot be empty"),
        (SMOLLM, "", {}, "cannot be empty"),
        (BERT, "a\ud800", {}, "Input 0 must be valid Unicode"),
        (BERT, "a", {"truncate": 2}, "from 3 to 24"),
        (BERT, "a", {"truncate": LIMIT + 1}, "from 3 to 24"),
        (BERT, "a", {"prompt_name": "query"}, "put the prefix in the text"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(model, given, options, message):
    with pytest.raises(ValidationError, match=message):
        encode(encoder(model), (given,), **options)
