"""Allowed tokens, bad words and a minimum length on a small real model, however the steps are scheduled."""

import re

import pytest
import torch
import transformers
from msgspec.structs import replace

from references import GPT2, reference
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_server.engine.token_filter import NO_TOKEN_LEFT
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.protocol.messages import Request, Sampling, TokenRules

VOCABULARY, END = 50304, 50256
ALLOWED = (10, 11, 12, END)
BAD_WORDS = ((10, 10), (11, 11, 11), (12, 12), (11, 12, 11, 12))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def engine(folder):
    return open_engine(folder, steps_in_flight=2, max_total_tokens=64, max_batch_total_tokens=64)


def mask(ids):
    return sum(1 << each for each in ids).to_bytes(VOCABULARY // 8, "little")


def request(number, allowed=ALLOWED, bad_words=(), min_tokens=0, **fields):
    rules = TokenRules(allowed=mask(allowed), bad_words=bad_words, ending=mask([END]), min_tokens=min_tokens)
    # The answer ends as soon as it may.
    fields.setdefault("sampling", Sampling(bias_ids=(END,), biases=(50.0,)))
    return Request(
        id=number, prompt_ids=random_prompt(14, number), max_new_tokens=40, token_rules=rules, **fields
    )


def test_answers_are_transformers_through_overlap_preemption_drafts_and_resumption(folder, engine):
    requests = [request(at, bad_words=BAD_WORDS * (at > 0), min_tokens=20 + at) for at in range(4)]
    model, wanted = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for each in requests:
        output = model.generate(
            torch.tensor([each.prompt_ids]),
            max_new_tokens=40,
            min_new_tokens=each.token_rules.min_tokens,
            bad_words_ids=list(map(list, each.token_rules.bad_words)) or None,
            prefix_allowed_tokens_fn=lambda *_: ALLOWED,
            sequence_bias=[[[END], 50.0]],
            eos_token_id=END,
        )
        wanted.append(output[0, 14:].tolist())
    assert list(map(len, wanted)) == [21, 22, 23, 24]
    drafting = open_engine(folder, speculate=3)
    for each in engine, drafting:
        assert list(map(token_ids, run(each, *requests))) == wanted
        [rest] = run(each, replace(requests[1], generated_ids=tuple(wanted[1][:7])))
        assert token_ids(rest) == wanted[1][7:]
    assert engine.status().preemptions
    assert drafting.status().accepted_draft_tokens


def test_a_grammar_holds_too_and_a_dead_end_fails_alone(engine):
    tokenizer = reference(GPT2).tokenizer
    a, b, c = tokenizer.convert_tokens_to_ids(["a", "b", "c"])
    grammar, drawn = compile_grammar(Grammar("regex", "[a-c]{1,6}")), Sampling(temperature=1, top_p=0.9)
    *answers, stuck, cornered = run(
        engine,
        request(0, (a, b, END), ((a, a), (b, b)), min_tokens=4, grammar=grammar),
        request(1, (c, END), min_tokens=30, grammar=grammar),
        request(2, (c,), grammar=grammar),
        request(3, (10,), grammar=grammar),
        request(4, (a,), ((a, a),), sampling=drawn),
    )
    texts = [tokenizer.decode(token_ids(outputs[:-1])) for outputs in answers]
    assert re.fullmatch("abab|baba", texts[0])
    assert texts[1:] == ["cccccc"] * 2
    assert {outputs[-1].finish_reason for outputs in answers} == {"eos_token"}
    assert [output.error for output in stuck + cornered] == [NO_TOKEN_LEFT, None, NO_TOKEN_LEFT]
