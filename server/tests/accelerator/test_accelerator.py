"""The engine on a Gaudi card or a GPU, on seeded checkpoints, against transformers and PEFT on the CPU.

Nothing here needs the network. The tests marked `release` widen the coverage, and take much longer.
"""

import functools

import msgspec
import pytest
import tokenizers
import transformers

import device_process
from byte_tokenizer import byte_tokenizer_json
from draft_models import save_eagle3, save_with_mtp
from families import BY_NAME
from peft_reference import adapted, error_of_change, save_adapter, train
from quantized_models import mxfp4_model, quantize
from references import Reference
from small_models import greedy, random_prompt, save_family, token_ids
from tgi_server.protocol.messages import Sampling
from tgi_server.tools.doctor.verdicts import judge_memory
from training_runs import batches_of, write_job

pytestmark = pytest.mark.accelerator

# How far a log-probability in float32 may be from the reference's. A card sums in another order.
TOLERANCE = 2e-3

SHORT = {
    "dtype": "float32",
    "warmup": "full",
    "minimal_buckets": True,
    "block_size": 16,
    "max_total_tokens": 128,
    "max_batch_prefill_tokens": 40,
    "max_batch_total_tokens": 208,
    "max_batch_size": 4,
}
SHORT_BATCH = [greedy(n, length, score_prompt=True) for n, length in enumerate([1, 15, 16, 17, 41, 98])]

# These keep the device's own block size.
CONTEXT = 9216
LONG = {
    "dtype": "float32",
    "warmup": "full",
    "max_total_tokens": CONTEXT,
    "max_batch_prefill_tokens": 1024,
    "max_batch_total_tokens": CONTEXT,
    "max_batch_size": 4,
}
LONG_CONFIGS = {"Llama 3": {}, "Gemma 3": {"sliding_window": 300}}
DOCUMENT = random_prompt(8900, 0)
LONG_BATCHES = [
    [greedy(0, 0, 12, prompt_ids=DOCUMENT), greedy(1, 5, 12)],
    # This one hits the prefix cache, and differs from it in the middle of a block.
    [greedy(2, 0, 12, prompt_ids=DOCUMENT[:8850] + random_prompt(200, 2))],
    # These prompts fit in the KV cache together, but not with their answers, so a request is preempted.
    [greedy(3, 0, 260, prompt_ids=DOCUMENT[:8300]), *(greedy(4 + n, 130 + n, 260) for n in range(3))],
]
SAMPLINGS = [
    Sampling(temperature=0.8, top_k=20, seed=1),
    Sampling(temperature=1.0, top_p=0.9, frequency_penalty=2.0, seed=2),
    Sampling(temperature=1.2, typical_p=0.8, repetition_penalty=1.3, seed=3),
]
SAMPLED = [greedy(7 + n, 9 + 70 * n, 12, sampling=each, top_n_tokens=3) for n, each in enumerate(SAMPLINGS)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer_json())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, tokenizer):
    """Returns a function that saves a family's seeded checkpoint."""

    @functools.cache
    def save(family, **config):
        return save_family(tmp_path_factory.mktemp("model"), BY_NAME[family], tokenizer=tokenizer, **config)

    return save


@pytest.fixture(scope="module")
def long_run(target, checkpoint):
    """Returns a function that serves the long batches and the sampled one, once for each family and mode."""
    default = {"hpu": "compile", "cuda": "graphs", "cpu": "eager"}[target.settings["device"]]

    @functools.cache
    def serve(family, execution):
        if default == "eager" != execution:
            pytest.skip("the CPU without its kernels only runs eagerly")
        folder = checkpoint(family, max_position_embeddings=CONTEXT, **LONG_CONFIGS[family])
        # In eager mode Gaudi compiles each operator by itself, so warming every bucket would take long.
        settings = LONG | {"execution": execution, "warmup": "off" if execution == "eager" else "full"}
        return folder, target.serve(folder, [*LONG_BATCHES, SAMPLED], **settings)

    return lambda family, execution=default: serve(family, execution)


def assert_matches(stock, request, outputs, tolerance=TOLERANCE):
    """Checks the log-probabilities, and that each token is the reference's best or ties with it."""
    answer, prompt = token_ids(outputs), request.prompt_ids
    assert len(answer) == request.max_new_tokens
    ids = [*prompt, *answer]
    table = stock.distributions(ids[:-1])
    wanted, best = table[range(len(table)), ids[1:]].tolist(), table.amax(-1).tolist()
    scores = [*outputs[0].prompt_scores, *(output.token for output in outputs)]
    first = 0 if request.score_prompt else len(prompt) - 1
    assert [score.logprob for score in scores] == pytest.approx(wanted[first:], abs=tolerance)
    assert wanted[-len(answer) :] == pytest.approx(best[-len(answer) :], abs=2 * tolerance)


def assert_short_batch_matches(folder, served, tolerance=TOLERANCE):
    stock = Reference(folder, attn_implementation="eager")  # the other kinds have no soft cap
    for request, outputs in zip(SHORT_BATCH, served.outputs, strict=True):
        assert_matches(stock, request, outputs, tolerance)


def assert_was_warm(served):
    assert (served.status.serving_compilations, served.status.cpu_fallbacks) == (0, 0)


@pytest.mark.parametrize("family", LONG_CONFIGS)
def test_long_contexts_prefix_hits_and_preemption_match_transformers(long_run, family):
    folder, served = long_run(family)
    stock, requests = Reference(folder), [request for batch in LONG_BATCHES for request in batch]
    for request, outputs in zip(requests, served.outputs[: len(requests)], strict=True):
        assert_matches(stock, request, outputs)
    assert served.status.prefix_hit_tokens > 8192
    assert served.status.preemptions > 0
    assert any(bucket.sliced for bucket in served.used_buckets)
    assert any(not bucket.blocks for bucket in served.used_buckets)
    assert_was_warm(served)


@pytest.mark.parametrize("execution", ["graphs", "compile"])
def test_replayed_and_compiled_graphs_match_eager_execution(long_run, execution):
    (_, served), (_, eager) = long_run("Llama 3", execution), long_run("Llama 3", "eager")
    assert (served.execution, eager.execution) == (execution, "eager")
    assert served.status.warmup_compilations > 0
    assert_was_warm(served)
    for outputs, wanted in zip(served.outputs, eager.outputs, strict=True):
        assert token_ids(outputs) == token_ids(wanted)
        logprobs = [output.token.logprob for output in wanted]
        assert [output.token.logprob for output in outputs] == pytest.approx(logprobs, abs=TOLERANCE)


def test_a_seed_draws_the_same_tokens_as_on_the_cpu(target, long_run):
    folder, served = long_run("Llama 3")
    settings = SHORT | {"max_total_tokens": 208, "warmup": "off", "disable_custom_kernels": True}
    on_cpu = target.serve(folder, [SAMPLED], device="cpu", **settings)
    assert list(map(token_ids, served.outputs[-len(SAMPLED) :])) == list(map(token_ids, on_cpu.outputs))


@pytest.mark.parametrize("family", ["Gemma 3", slow("Qwen 3.5")])
def test_histories_that_return_from_the_host_tier_match_transformers(target, checkpoint, family):
    firsts = [greedy(number, 90, 4) for number in range(6)]
    later = [greedy(6 + each.id, 0, 4, prompt_ids=(*each.prompt_ids, 5, 6)) for each in firsts]
    batches, folder = [[each] for each in firsts + later], checkpoint(family)
    served = target.serve(folder, batches, kv_offload_size=2**23, **SHORT | {"max_batch_size": 1})
    stock = Reference(folder, attn_implementation="eager")
    for request, outputs in zip(later, served.outputs[len(firsts) :], strict=True):
        assert outputs[0].cached_tokens == 80
        assert_matches(stock, request, outputs)
    assert served.status.host_loaded_blocks > 0
    assert_was_warm(served)


def test_peak_memory_is_within_the_plan_and_step_times_are_printed(target, checkpoint, capsys):
    """On a real accelerator the layers are as wide as Llama 3.2 3B's, so that launches are not all."""
    heads, kv_heads, head_dim = (24, 8, 128) if target.is_real else (4, 1, 32)
    sizes = {"hidden_size": heads * head_dim, "intermediate_size": 8 * heads * head_dim // 3}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 4096}
    limits = {"max_total_tokens": 4096, "max_batch_prefill_tokens": 2048, "max_batch_size": 8}
    batch = [greedy(number, 4000 - 500 * number, 8) for number in range(8)]
    folder = checkpoint("Llama 3", **sizes)
    served = target.serve(folder, [batch], True, dtype="bfloat16", warmup="full", **limits)
    memory = judge_memory(served.peak_bytes, served.planned_bytes)
    with capsys.disabled():
        print(f"\n{served.hardware}; execution {served.execution}; {memory.detail}")
        print(f"{'Bucket':<44}{'Measured, ms':>14}{'Estimated, ms':>15}{'Ratio':>8}")
        for bucket, measured, estimated in map(msgspec.structs.astuple, served.step_times):
            print(f"{bucket:<44}{1e3 * measured:>14.2f}{1e3 * estimated:>15.2f}{measured / estimated:>8.1f}")
    assert [len(token_ids(outputs)) for outputs in served.outputs] == [8] * len(batch)
    assert memory.verdict == "pass", memory.detail
    assert_was_warm(served)


@pytest.mark.parametrize(
    "family", [name if name in ("Gemma 2", "Qwen 3 MoE") else slow(name) for name in BY_NAME]
)
def test_each_family_matches_transformers(target, checkpoint, family):
    # The fallback runner has buckets of its own.
    settings = SHORT | {"minimal_buckets": BY_NAME[family].runner == "paged"}
    served = target.serve(folder := checkpoint(family), [SHORT_BATCH], **settings)
    assert_short_batch_matches(folder, served)
    assert_was_warm(served)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.2),
        slow({"dtype": "float16"}, 0.03),
        slow({"dtype": "float16", "kv_cache_dtype": "int8"}, 0.2),
        slow({"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3fn"}, 0.7),
        slow({"speculate": 2}, TOLERANCE),
    ],
    ids=str,
)
def test_other_precisions_and_speculation_stay_close_to_transformers(target, checkpoint, settings, tolerance):
    served = target.serve(folder := checkpoint("Llama 3"), [SHORT_BATCH], **SHORT | settings)
    assert_short_batch_matches(folder, served, tolerance)
    assert_was_warm(served)


@pytest.mark.parametrize("kind", ["itself", slow("EAGLE-3"), slow("MTP")])
def test_a_draft_model_changes_no_answer(target, checkpoint, tokenizer, tmp_path, kind):
    folder = draft = checkpoint("Llama 3", num_hidden_layers=6)
    if kind == "EAGLE-3":
        save_eagle3(draft := str(tmp_path), folder, "original")
    elif kind == "MTP":
        folder, draft = str(tmp_path), "mtp"
        save_with_mtp(folder, "qwen3", "qwen", head_dim=16, tokenizer=tokenizer)
    served = target.serve(folder, [SHORT_BATCH], draft_model=draft, speculate=3, **SHORT)
    assert_short_batch_matches(folder, served)
    assert served.status.draft_tokens > 0
    assert kind != "itself" or served.status.accepted_draft_tokens > 0.9 * served.status.draft_tokens
    assert_was_warm(served)


# On Gaudi, FP8 products also round their inputs, and the operator for MXFP4 experts gives bfloat16.
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("gptq 4", TOLERANCE),
        slow("awq", TOLERANCE),
        slow("int8", TOLERANCE),
        slow("fp8", 1.5),
        slow("mxfp4", 0.2),
    ],
)
def test_a_quantized_checkpoint_stays_close_to_its_dequantized_form(
    target, tokenizer, tmp_path, name, tolerance
):
    # Each token takes all the experts, since rounding could otherwise change its choice.
    make = functools.partial(mxfp4_model, num_experts_per_tok=4)
    make = make if name == "mxfp4" else functools.partial(quantize, name=name)
    stored, dequantized = make(tmp_path, tokenizer=tokenizer)
    served = target.serve(stored, [SHORT_BATCH], **SHORT)
    assert_short_batch_matches(dequantized, served, tolerance)
    assert_was_warm(served)


@pytest.mark.release
def test_without_warmup_the_first_call_of_each_bucket_is_right(target, checkpoint):
    served = target.serve(folder := checkpoint("Llama 3"), [SHORT_BATCH], **SHORT | {"warmup": "off"})
    assert_short_batch_matches(folder, served)


@pytest.mark.release
@pytest.mark.parametrize("execution", ["graphs", "compile", "eager"])
def test_adapters_that_share_one_slot_match_peft(target, checkpoint, tmp_path, execution):
    if target.settings["device"] == "cpu" and execution != "eager":
        pytest.skip("the CPU without its kernels only runs eagerly")
    llama = checkpoint("Llama 3")
    folders = {name: save_adapter(llama, tmp_path / name, seed, size=0.1) for seed, name in enumerate("ab")}
    stocks = {name: adapted(llama, folder) for name, folder in folders.items()} | {"": Reference(llama)}
    requests = [greedy(number, 37 - number, adapter=name) for number, name in enumerate(stocks)]
    listed = [f"{name}={folder}" for name, folder in folders.items()]
    served = target.serve(llama, [requests], lora_adapters=listed, max_loras=1, execution=execution, **SHORT)
    for request, outputs in zip(requests, served.outputs, strict=True):
        assert_matches(stocks[request.adapter], request, outputs)
    assert_was_warm(served)


@pytest.mark.release
def test_twenty_training_steps_match_peft(target, checkpoint, tmp_path):
    llama = checkpoint("Llama 3")
    folder, task = write_job(tmp_path / "job", save_adapter(llama, tmp_path / "start"))
    settings = SHORT | {
        "model_id": llama,
        "adapter_dir": ".",
        "fine_tuning": True,
        "max_training_tokens": 128,
    }
    losses = target.call(device_process.fine_tune, settings, str(folder.path))
    wanted, before, after = train(llama, folder.start, batches_of(task))
    assert losses == pytest.approx(wanted, abs=1e-4)
    assert error_of_change(llama, folder.result, before, after) < 0.01
