"""`LLM.embed` and `LLM.score`. The tests marked `release` compare them with sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from pooling_reference import (
    E5,
    MINILM,
    MPNET,
    MS_MARCO,
    QUERY,
    TEXTS,
    TOO_LONG,
    assert_close,
    cross_encoder,
    embedder,
    mean_states,
    unit,
)
from tgi_server import LLM, PoolingParams, RequestError


@pytest.fixture(scope="module")
def llm():
    with LLM(MINILM, dtype="float32", execution="eager", warmup="off") as opened:
        yield opened


def embed(llm, prompts, **options):
    return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False, **options)]


def score(llm, queries, documents, **options):
    return [result.outputs.score for result in llm.score(queries, documents, use_tqdm=False, **options)]


def test_each_prompt_has_its_own_form_and_parameters(llm):
    [first] = llm.embed(TEXTS[0], use_tqdm=False)
    prompts = [{"prompt": TEXTS[0]}, {"prompt_token_ids": first.prompt_token_ids}]
    params = [PoolingParams(dimensions=np.int64(5)), PoolingParams(use_activation=False)]
    (short, raw), [state] = embed(llm, prompts, pooling_params=params), mean_states(TEXTS[:1])
    assert_close(first.outputs.embedding, unit(state))
    assert_close(short, unit(state[:5]))
    assert_close(raw, state)
    assert llm.embed([]) == []


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_prompt_tokens": 12},
        {"pooling_params": PoolingParams(truncate_prompt_tokens=12)},
        {"tokenization_kwargs": {"truncation": True, "max_length": 12}},
    ],
)
def test_each_of_vllms_ways_truncates(llm, options):
    assert_close(embed(llm, TOO_LONG, **options), unit(mean_states([TOO_LONG], length=12)))


def test_an_embedder_scores_by_the_cosine(llm):
    vectors = unit(mean_states(TEXTS[:3]))
    assert_close(score(llm, TEXTS[0], TEXTS[:3]), vectors @ vectors[0])
    assert_close(score(llm, TEXTS[:2], TEXTS[1:3]), (vectors[:2] * vectors[1:]).sum(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: embed(llm, ["a", TOO_LONG]), "Prompt 1 must have at most 256 tokens"),
        (lambda llm: embed(llm, ["a", None]), "Prompt 1: a prompt must be text"),
        (lambda llm: embed(llm, "a", pooling_params=PoolingParams(dimensions="4")), "`dimensions`"),
        (lambda llm: embed(llm, "a", tokenization_kwargs={"padding": True}), "`padding`"),
        (lambda llm: score(llm, "a", ["a", "b", "a", TOO_LONG]), "Pair 3 must have at most 256 tokens"),
        (lambda llm: score(llm, ["a", "b"], ["a", "b", "c"]), "of one length"),
        (lambda llm: llm.generate("a"), "generates no text"),
        (lambda llm: llm.answer("a", "b"), "question-answering encoder"),
    ],
)
def test_a_refusal_names_its_cause(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


@pytest.mark.release
@pytest.mark.parametrize("model_id", [MINILM, MPNET, E5])
def test_embeddings_equal_sentence_transformers_alone_and_batched(model_id):
    texts = [*TEXTS, "", TOO_LONG]
    expected = embedder(model_id).encode(texts)
    with LLM(model_id, dtype="float32") as llm:
        assert_close(embed(llm, texts, truncate_prompt_tokens=-1), expected)
        assert_close([embed(llm, text, truncate_prompt_tokens=-1)[0] for text in texts], expected)


@pytest.mark.release
def test_scores_equal_sentence_transformers_alone_and_batched():
    pairs = [*((QUERY, text) for text in (*TEXTS, "", TOO_LONG)), (TOO_LONG, QUERY), (TOO_LONG, TOO_LONG)]
    expected = cross_encoder(MS_MARCO).predict(pairs)
    with LLM(MS_MARCO, dtype="float32") as llm:
        assert_close(score(llm, *zip(*pairs, strict=True), truncate_prompt_tokens=-1), expected)
        assert_close([score(llm, *pair, truncate_prompt_tokens=-1)[0] for pair in pairs], expected)


@pytest.mark.release
@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_and_lengths_follow_the_checkpoints_files(tmp_path, include_prompt):
    source = snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = shutil.copytree(source, tmp_path / "model")
    prompts = {"query": "Find a passage on: ", "document": "passage: "}
    edits = {
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": "document",
            "truncate_dim": 100,
        },
        "1_Pooling/config.json": {"include_prompt": include_prompt},
        "sentence_bert_config.json": {"max_seq_length": 48},
    }
    for name, fields in edits.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    with LLM(folder, dtype="float32") as llm:
        for name in (None, "query"):
            expected = embedder(folder).encode(TEXTS, prompt_name=name)
            assert_close(embed(llm, TEXTS, prompt_name=name, truncate_prompt_tokens=-1), expected)
