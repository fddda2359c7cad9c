"""Small models, EAGLE-3 heads and MTP layers draft what their references do, and change no answer."""

import functools
import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace

from draft_models import save_eagle3, save_with_mtp, small_model_reference
from families import BY_NAME
from gaudi import run_on_card
from small_models import (
    VOCABULARY,
    greedy,
    open_engine,
    random_prompt,
    run,
    save_model,
    small_tokenizer,
    token_ids,
)
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Sampling

# With few tokens to choose from, even a seeded draft is often right.
FEW = Sampling(bias_ids=(64, 66, 68), biases=(12.0,) * 3)
PREFIX = random_prompt(50, 99)
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
MTP_MODELS = {
    "DeepSeek": ("deepseek_v3", "deepseek", BY_NAME["DeepSeek 3"].config),
    "GLM": ("glm4_moe", "deepseek", GLM),
    "Qwen": ("qwen3", "qwen", {"head_dim": 16, "tie_word_embeddings": True}),
    "MiMo": ("qwen2", "mimo", {}),
}
FLAT = {"disable_custom_kernels": True}


def release(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Gives a kind of draft's target folder, its --draft-model and its reference."""
    llama = functools.cache(lambda: save_model(tmp_path_factory.mktemp("target"), num_hidden_layers=6))

    @functools.cache
    def save(kind):
        folder = str(tmp_path_factory.mktemp("draft"))
        if kind in MTP_MODELS:
            family, layout, config = MTP_MODELS[kind]
            if family == "deepseek_v3" and transformers.__version__.startswith("4."):
                pytest.skip("it needs transformers 5")
            return folder, "mtp", save_with_mtp(folder, family, layout, **config)
        if kind in ("original", "speculators"):
            return llama(), folder, save_eagle3(folder, llama(), kind)
        family, config = {
            "padded": ("mistral", {"sliding_window": 20, "vocab_size": 320}),
            "shorter": ("gpt2", {"vocab_size": 300, "n_positions": 70}),
        }[kind]
        save_model(folder, family, tokenizer=small_tokenizer(VOCABULARY), **config)
        return llama(), folder, small_model_reference(folder)

    return save


def open_drafting(target, draft, steps_in_flight=1, **settings):
    engine = open_engine(target, steps_in_flight, draft_model=draft, speculate=3, **settings)
    engine.speculator.fixed_count = 3
    return engine


def run_plain(engine, *requests):
    engine.speculator.fixed_count, count = 0, engine.speculator.fixed_count
    outputs = run(engine, *requests)
    engine.speculator.fixed_count = count
    return outputs


def watch_drafts(engine):
    """Returns a dictionary that gets the draft model's tokens, by the known tokens that they follow."""
    drafts, collect = defaultdict(list), engine.executor.collect

    def watch(handle):
        results, step = collect(handle), handle.local.step
        for chunk, result in zip(step.chunks, results, strict=True):
            if step.is_for_draft_model and chunk.sampling:
                drafts[tuple(engine.scheduler.running[chunk.request_id].token_ids)].append(result.token)
        return results

    engine.executor.collect = watch
    return drafts


def crowd(sampling=FEW):
    return [
        greedy(at, 0, 14, prompt_ids=PREFIX[:shared] + random_prompt(own, at), sampling=sampling)
        for at, (shared, own) in enumerate([(50, 9), (48, 3), (0, 1)])
    ]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("original", {"execution": "graphs"}),
        ("DeepSeek", {"execution": "graphs"}),
        release("speculators", FLAT),
        release("shorter", FLAT),
        release("Qwen", {}),
        release("MiMo", {}),
        release("GLM", {"execution": "graphs"}),
        release("DeepSeek", FLAT),
        release("padded", {"execution": "graphs"}),
        release("padded", FLAT),
    ],
)
def test_the_drafts_are_the_references_and_the_answers_are_plain_decodings(pairs, kind, settings):
    target, draft, reference = pairs(kind)
    engine = open_drafting(target, draft, 2, **settings)
    drafts, (first, *others) = watch_drafts(engine), crowd()
    # The second batch finds its prefix in both caches, and the plain run leaves more in the target's alone.
    outputs = run(engine, first)
    plain = run_plain(engine, first, *others)
    outputs += run(engine, *others)
    assert list(map(token_ids, outputs)) == list(map(token_ids, plain))
    assert 2 < engine.status().accepted_draft_tokens < engine.status().draft_tokens
    check_drafts(drafts, reference)


@pytest.mark.release
def test_a_heads_features_come_back_from_the_host_tier_with_their_blocks(pairs):
    target, draft, reference = pairs("original")
    engine = open_drafting(target, draft, max_batch_total_tokens=128, kv_offload_size=2**22)
    drafts, first = watch_drafts(engine), crowd()[0]
    for each in (first, greedy(1, 120, 2)):
        run_plain(engine, each)
    run(engine, first)
    assert engine.status().host_loaded_blocks
    check_drafts(drafts, reference)


@torch.no_grad()
def check_drafts(drafts, reference):
    assert drafts
    for known, tokens in drafts.items():
        for index, token in enumerate(tokens):
            logits = reference(known, [each.id for each in tokens[:index]])
            logits[list(FEW.bias_ids)] += FEW.biases[0]
            assert token.id == logits.argmax()
            assert token.logprob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-3)


def test_a_model_agrees_with_itself_whatever_the_request_asks_for(pairs):
    target, _, _ = pairs("padded")
    engine = open_drafting(target, target, 2)
    sampled = Sampling(temperature=1.0, seed=3, top_p=0.9)
    requests = [
        greedy(0, 20, 21, sampling=sampled),
        greedy(1, 20, 21, sampling=replace(FEW, temperature=1.0, seed=4, frequency_penalty=0.7)),
        greedy(2, 20, 21, sampling=replace(sampled, watermark=True)),
        greedy(3, 20, 21, sampling=sampled, grammar=compile_grammar(Grammar("regex", "([a-f][0-9]){20}"))),
    ]
    for batch in (requests[:2], requests):  # the first runs its draft steps from placeholders
        for wanted, outputs in zip(run_plain(engine, *batch), run(engine, *batch), strict=True):
            assert [each.token for each in outputs] == [each.token for each in wanted]
    assert engine.status().accepted_draft_tokens == engine.status().draft_tokens > 80


def test_a_head_draws_with_the_noise_of_the_position_that_it_predicts(pairs):
    engine = open_drafting(*pairs("Qwen")[:2])
    run(engine, greedy(0, 5, 21, sampling=Sampling(temperature=1e4, seed=1)))  # so that only the noise counts
    assert engine.status().accepted_draft_tokens == engine.status().draft_tokens == 15


@pytest.mark.release
def test_a_draft_in_int4_is_planned_smaller_and_leaves_the_target_as_it_is(pairs):
    target, _, _ = pairs("padded")
    whole, small = (open_drafting(target, target, draft_quantize=each) for each in (None, "int4"))
    assert small.plan.memory.draft < whole.plan.memory.draft - whole.plan.memory.weights // 2
    assert small.plan.memory.weights == whole.plan.memory.weights
    for wanted, outputs in zip(run_plain(whole, *crowd()), run(small, *crowd()), strict=True):
        assert [each.token for each in outputs] == [each.token for each in wanted]
    assert 0 < small.status().accepted_draft_tokens < small.status().draft_tokens


def serve_on_card(target, draft, settings):
    limits = {"max_total_tokens": 96, "max_batch_size": 3, "block_size": 16, "minimal_buckets": True}
    engine = open_drafting(
        target, draft, None, device="hpu", dtype="float32", warmup="full", **limits | settings
    )
    while not engine.warmup.done:
        engine.warmup.warm_next()
    requests = crowd(replace(FEW, temperature=1.0, seed=1, frequency_penalty=0.1))
    answers = [list(map(token_ids, each(engine, *requests))) for each in (run, run_plain)]
    status = engine.status()
    counts = status.serving_compilations, status.cpu_fallbacks
    return [answers[0] == answers[1], status.accepted_draft_tokens > 0, *counts]


@pytest.mark.release
@pytest.mark.parametrize(
    ("kind", "execution"), [("padded", "graphs"), ("GLM", "graphs"), ("speculators", "compile")]
)
def test_nothing_compiles_while_gaudis_stand_in_serves(pairs, kind, execution):
    variables = {"PT_HPU_LAZY_MODE": str(int(execution == "graphs"))}
    found = run_on_card(serve_on_card, *pairs(kind)[:2], {"execution": execution}, variables=variables)
    assert found == [True, True, 0, 0]


@pytest.mark.release
def test_the_plan_counts_all_that_a_head_holds(pairs):
    engine = open_drafting(*pairs("original")[:2], **FLAT, execution="compile")
    runner = engine.executor.worker.draft_runner
    modules = runner.forward.parts.model, runner.forward.parts.layers
    held = sum(each.nbytes for module in modules for each in module.parameters())
    held += sum(each.nbytes for each in runner.state.tensors())
    assert 0.9 * held < engine.plan.memory.draft < 1.2 * held


def edited(folder, tmp_path, **changes):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return str(copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "dflash"}, "speculator of the type dflash"),
        ({"target_hidden_size": 128}, "hidden size of 128"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "the served model has 6"),
        ({"transformer_layer_config": {"num_hidden_layers": "1"}}, "num_hidden_layers is '1'"),
        ({"norm_before_fc": False}, "input_norm"),
        ({"draft_vocab_size": 100}, "no d2t that maps its 100 tokens"),
    ],
)
def test_a_head_that_does_not_suit_is_refused(pairs, tmp_path, changes, cause):
    target, draft, _ = pairs("speculators")
    with pytest.raises(StartupError, match=f"^--draft-model .* cannot be used.*{cause}"):
        open_drafting(target, edited(draft, tmp_path, **changes))


@pytest.mark.release
def test_other_drafts_that_do_not_suit_are_refused(pairs, tmp_path):
    target, draft, _ = pairs("padded")
    other = edited(draft, tmp_path)
    small_tokenizer(VOCABULARY).train_new_from_iterator(["other words"], 300).save_pretrained(other)
    for model, name, cause in [
        (target, other, "Its tokenizer is not the served model's"),
        (target, "mtp", "declares no multi-token prediction layers"),
        (edited(target, tmp_path / "2", num_nextn_predict_layers=1), "mtp", "hold no multi-token prediction"),
        (target, str(tmp_path), "has no config.json"),
    ]:
        with pytest.raises(StartupError, match=f"^--draft-model .* cannot be used.*{cause}"):
            open_drafting(model, name)
