import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer

from sample_tokenizers import BYTE_FALLBACK, GPT2, WORDPIECE, files, ours, reference, seeded
from tgi_server.frontend.chat.renderer import Chat, ChatRenderer
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.validation import Limits, Validator
from tgi_server.protocol import rpc
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Command, Sampling

TEMPLATE = "{{ bos_token }}{{ messages[0].content }}"
LENIENT = Dialect()
STRICT = Dialect(min_new_tokens=1, strict_ranges=True)
IDS = Dialect(text_is_ids=True)


def validator(tokenizer, vocab_size=50257, ignore_eos=False):
    limits = Limits(
        vocab_size=vocab_size,
        max_input_tokens=128,
        max_total_tokens=256,
        max_stop_sequences=4,
        max_top_n_tokens=5,
        ignore_eos=ignore_eos,
    )
    chat_files = replace(files(BYTE_FALLBACK), chat_template=TEMPLATE)
    return Validator(tokenizer, ChatRenderer(chat_files), limits)


def validate(prompt="Hello", dialect=LENIENT, name=GPT2, **options):
    return validator(ours(name)).validate(7, prompt, Options(**options), dialect).request


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", value) for value in (-0.1, math.nan, math.inf)),
        *(("repetition_penalty", value) for value in (0.0, -1.0, math.nan, math.inf)),
        *(("frequency_penalty", value) for value in (2.1, -2.1, math.nan)),
        *(("presence_penalty", value) for value in (2.1, -math.inf, math.nan)),
        *((field, value) for field in ("top_p", "typical_p") for value in (-0.1, 1.1, math.nan)),
        ("typical_p", 0.0),
        ("top_k", -2),
        ("top_k", 2**31),
        ("seed", -(2**63) - 1),
        ("seed", 2**64),
        ("truncate", 0),
        ("truncate", 129),
        ("stop", tuple("abcde")),
        ("stop", ("",)),
        ("stop", ("a" * 1025,)),
        ("stop", ("\ud800",)),
    ],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(ValidationError, match=f"`{field}(_prompt_tokens)?` must be"):
        validate(**{field: value})


@pytest.mark.parametrize("options", [{"top_p": 1.0}, {"typical_p": 1.0}, {"top_k": 0}, {"top_k": -1}])
def test_only_tgi_refuses_a_filter_that_keeps_every_token(options):
    assert validate(temperature=1.0, seed=3, **options).sampling == Sampling(temperature=1.0, seed=3)
    with pytest.raises(ValidationError):
        validate(dialect=STRICT, **options)


def test_zero_new_tokens_depends_on_the_dialect():
    assert validate(max_new_tokens=0).max_new_tokens == 0
    with pytest.raises(ValidationError, match="`max_tokens` must be >= 1"):
        validate(dialect=STRICT, max_new_tokens=0)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "cannot be empty"),
        ([], "cannot be empty"),
        (Chat([]), "cannot be empty"),
        ("a\udc00", "lone surrogate"),
        (Chat([{"role": "user", "content": "\udc00"}]), "lone surrogate"),
        ([5, 50257], "0 to 50256. Given: 50257"),
        ([-1, 5], "Given: -1"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(ValidationError, match=message):
        validate(prompt)


def test_text_without_tokens_is_refused():
    backend = Tokenizer.from_str(files(WORDPIECE).tokenizer_json)
    backend.post_processor = None
    with pytest.raises(ValidationError, match="no tokens"):
        validator(TextTokenizer(backend.to_str())).validate(1, "  ", Options(), LENIENT)


def test_a_token_that_the_model_lacks_is_refused():
    with pytest.raises(ValidationError, match="Given: 50256"):
        validator(ours(GPT2), vocab_size=50256).validate(1, "<|endoftext|>", Options(), LENIENT)


@pytest.mark.parametrize(("tokens", "asked", "granted"), [(128, 128, 128), (6, 250, 250), (6, None, 250)])
def test_a_request_may_fill_the_context(tokens, asked, granted):
    assert validate([5] * tokens, max_new_tokens=asked).max_new_tokens == granted


@pytest.mark.parametrize(
    ("tokens", "asked", "message"),
    [
        (128, 129, "<= 256. Given: 128 `prompt` tokens and 129 `max_tokens` .--max-total-tokens.$"),
        (129, 1, "^`prompt` must have at most 128 tokens. Given: 129 .--max-input-tokens.$"),
        (400, None, "^`prompt` must have at most 128 tokens. Given: 400 .--max-input-tokens.$"),
        (400, 3, "<= 256.*at most 128"),
    ],
)
def test_a_limit_is_stated_with_the_true_counts(tokens, asked, message):
    with pytest.raises(ValidationError, match=message):
        validate([5] * tokens, max_new_tokens=asked)


def test_truncation_keeps_the_end_and_rescues_a_long_prompt():
    text = " ".join(map(str, range(300)))
    request = validate(text, truncate=10)
    assert list(request.prompt_ids) == reference(GPT2).encode(text)[-10:]
    assert request.max_new_tokens == 246


def test_a_chat_has_one_start_token():
    request = validate(Chat([{"role": "user", "content": "hello"}]), name=BYTE_FALLBACK)
    assert request.prompt_ids.count(reference(BYTE_FALLBACK).bos_token_id) == 1


def test_temperature_zero_is_greedy_and_keeps_the_penalties():
    assert validate(top_p=0.5, seed=4, presence_penalty=1.0).sampling == Sampling(presence_penalty=1.0)


def test_an_absent_seed_is_drawn():
    assert validate(temperature=1.0).sampling.seed != validate(temperature=1.0).sampling.seed


_floats = st.floats() | st.floats(0, 1)
_integers = st.integers() | st.integers(0, 5) | st.sampled_from([2**31 - 1, 2**32, 2**64 - 1, 2**64])
_FIELDS = dict.fromkeys(["top_p", "typical_p", "repetition_penalty", "frequency_penalty"], _floats)
_FIELDS |= dict.fromkeys(["top_k", "seed", "max_new_tokens", "top_n_tokens", "truncate"], _integers)


@seeded
@given(temperature=_floats, field=st.sampled_from(list(_FIELDS)), data=st.data())
def test_whatever_is_accepted_crosses_the_wire_and_suits_float32(temperature, field, data):
    try:
        request = validate(temperature=temperature, **{field: data.draw(_FIELDS[field])})
    except ValidationError:
        return
    assert rpc.decode_command(rpc.encode_command(Command(submit=(request,)))).submit == (request,)
    sampling = request.sampling
    assert 1e-30 < (sampling.temperature or 1) * sampling.repetition_penalty < 1e30


@pytest.mark.parametrize(
    ("total", "asked", "allowed"), [(256, None, 100), (150, None, 22), (256, 120, 120), (256, 0, 0)]
)
def test_a_server_that_ignores_the_end_token_has_a_default_length(total, asked, allowed):
    checker = validator(ours(GPT2), ignore_eos=True)
    checker.limits = replace(checker.limits, max_total_tokens=total)
    request = checker.validate(7, [5] * 128, Options(max_new_tokens=asked), LENIENT).request
    assert (request.max_new_tokens, request.ignore_eos) == (allowed, True)


def test_ids_as_text_get_no_start_token_and_are_truncated():
    assert validate("7, 8 ,009\n", IDS, BYTE_FALLBACK).prompt_ids == (7, 8, 9)
    assert validate("7,8,9", IDS, truncate=2).prompt_ids == (8, 9)


@pytest.mark.parametrize(
    "text", ["Hello", "1,,2", "1,", "1 2", "-1", "1.0", "?,1", "\u0663", "\ud800", "9" * 5000]
)
def test_ids_as_text_must_be_ids(text):
    with pytest.raises(ValidationError, match="comma-separated token ids") as refusal:
        validate(text, IDS)
    assert len(str(refusal.value).encode()) < 200


def test_ids_as_text_must_be_in_the_vocabulary_and_have_no_stop_strings():
    with pytest.raises(ValidationError, match="ids from 0 to 50256"):
        validate("1,50257", IDS)
    with pytest.raises(ValidationError, match="`stop` needs text"):
        validate("1,2", IDS, stop=("2",))
