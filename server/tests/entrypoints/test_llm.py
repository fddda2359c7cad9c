import asyncio
import json
import re
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from references import GPT2, SMOLLM, Reference, reference
from small_models import random_prompt, save_model
from tgi_server import LLM, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from tgi_server.engine.core import EngineCore

SMALL = {"dtype": "float32", "max_total_tokens": 128, "max_batch_size": 8}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def greedy(count=12, **others):
    return SamplingParams(temperature=0, max_tokens=count, **others)


@pytest.fixture(scope="module")
def llm():
    with LLM(GPT2, **SMALL) as opened:
        yield opened


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def test_text_and_ids_get_transformers_answers_in_order_each_by_its_own_params(llm, capsys):
    stock = reference(GPT2)
    ids = stock.prompt_ids(40)
    prompts = ["The port town", ids, {"prompt_token_ids": np.array(ids[:3])}, *["Monday,"] * 20]
    results = llm.generate(prompts, [greedy(3 + at % 5) for at in range(len(prompts))])
    assert [result.prompt for result in results[:3]] == ["The port town", None, None]
    for at, result in enumerate(results):
        [output] = result.outputs
        assert output.token_ids == stock.greedy(result.prompt_token_ids, 3 + at % 5)
        assert (output.text, output.finish_reason) == (stock.tokenizer.decode(output.token_ids), "length")
    assert "23/23" in capsys.readouterr().err
    assert llm.generate(ids, greedy(4))[0].outputs == results[1].outputs
    assert llm.generate([]) == []


def test_stops_scores_grammars_and_several_answers(llm):
    def first(params):
        return llm.generate("Monday, Tuesday,", params, use_tqdm=False)[0]

    scored = first(greedy(logprobs=3, prompt_logprobs=0))
    whole, ids = scored.outputs[0], scored.prompt_token_ids + scored.outputs[0].token_ids
    tables = [*scored.prompt_logprobs[1:], *whole.logprobs]
    found = [table[token_id] for table, token_id in zip(tables, ids[1:], strict=True)]
    assert found == pytest.approx(reference(GPT2).logprobs(ids), abs=1e-3)
    assert [len(tables[0]), len(tables[-1])] == [1, 3]
    [cut], [by_id] = (
        first(greedy(stop=",")).outputs,
        first(greedy(stop_token_ids=[whole.token_ids[1]])).outputs,
    )
    assert (cut.text, cut.finish_reason) == (whole.text.partition(",")[0], "stop")
    assert (by_id.token_ids, by_id.finish_reason) == (whole.token_ids[:2], "stop")
    assert json.loads(first(greedy(json_schema={"enum": ["rain", "sun"]})).outputs[0].text) in ("rain", "sun")
    three = first(SamplingParams(n=3, seed=1, max_tokens=6, ignore_eos=True)).outputs
    assert len({output.text for output in three}) == 3
    [best] = first(SamplingParams(best_of=3, seed=1, max_tokens=6, ignore_eos=True)).outputs
    assert best.text == max(three, key=lambda output: output.cumulative_logprob).text


def test_vllms_sampling_parameters_are_honoured(llm):
    def first(params):
        return llm.generate("Monday, Tuesday,", params, use_tqdm=False)[0].outputs[0]

    plain = first(params := greedy())
    assert first(SamplingParams(min_p=1, max_tokens=12)).text == plain.text
    assert "March" in plain.text
    assert "March" not in first(greedy(bad_words=["March"])).text
    assert first(greedy(allowed_token_ids=np.array([7]))).token_ids == [7] * 12
    assert len(first(greedy(logit_bias={50256: 100}, min_tokens=3)).token_ids) == 4
    unread = first(greedy(detokenize=False))
    assert (unread.text, unread.token_ids) == ("", plain.token_ids)
    for name in "structured_outputs", "guided_decoding":
        assert first(greedy(**{name: StructuredOutputsParams(choice=["rain", "sun"])})).text in (
            "rain",
            "sun",
        )
    params.max_tokens = 2
    assert first(params).token_ids == plain.token_ids[:2]
    params.max_tokens = "two"
    with pytest.raises(RequestError, match="`max_tokens` cannot be used"):
        first(params)


def test_streams_run_beside_a_blocking_call_and_leaving_one_cancels_it(llm):
    async def read(prompt, most=None):
        pieces = []
        async for piece in llm.stream_generate(prompt, greedy(100 if most else 12)):
            pieces.append(piece)
            if len(pieces) == most:
                break
        return pieces

    async def as_in_a_notebook():
        streams = await asyncio.gather(read("Monday,"), read("One, two,"), read("Left", most=2))
        return streams, llm.generate(["Monday,", "One, two,"], greedy())

    streams, results = asyncio.run(as_in_a_notebook())
    assert ["".join(pieces) for pieces in streams[:2]] == [result.outputs[0].text for result in results]
    assert [len(pieces) for pieces in streams] == [12, 12, 2]


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["fine", ""], None, "Prompt 1: `prompt` cannot be empty"),
        (["fine", [1, 10**6]], None, "Prompt 1: .* ids from 0"),
        ([QUESTION], None, "messages go to `chat`"),
        ("fine", {"max_tokens": 999}, "`max_tokens` must be <= 128"),
        ("fine", {"top_p": "0.5"}, "`top_p` cannot be used"),
        ("fine", {"adapter_id": "none"}, "`adapter_id` must be one of"),
        ("fine", {"structured_outputs": StructuredOutputsParams(grammar="a")}, "takes `json`.*`grammar`"),
        ("fine", {"detokenize": False, "stop": "a"}, "`stop` needs text"),
        ("fine", {"length_penalty": 2}, "needs `use_beam_search`"),
        ("fine", {"use_beam_search": True, "top_k": 3}, "`top_k` cannot go with"),
        ("fine", {"use_beam_search": True, "best_of": 20}, "max_top_n_tokens=21"),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(llm, prompts, params, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, params and SamplingParams(**params))
    assert llm.generate("fine", greedy(1))[0].outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"port": 80}, "`port` cannot be honoured"),
        ({"max_total_token": 9}, "try `max_total_tokens`"),
        ({"dtype": "float8"}, "dtype cannot be 'float8'"),
        ({"decode_buckets": [999]}, "--decode-buckets cannot have 999"),
        ({"config_override": {"num_layer": 1}}, "cannot set 'num_layer'"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_thread(small, settings, message):
    before = [thread.name for thread in threading.enumerate() if thread.name in ("llm", "engine")]
    with pytest.raises(StartupError, match=message):
        LLM(small, **settings)
    assert [thread.name for thread in threading.enumerate() if thread.name in ("llm", "engine")] == before


def test_a_seed_repeats_a_program_and_closing_frees_the_model(small):
    def run(seed):
        with LLM(small, seed=seed, **SMALL) as llm:
            texts = [each.outputs[0].token_ids for each in llm.generate([[5, 6]] * 2, use_tqdm=False)]
            engine = weakref.ref([each for each in threading.enumerate() if each.name == "engine"][-1]._loop)
        assert engine() is None
        with pytest.raises(RequestError, match="closed"):
            llm.generate("a")
        return texts

    first = run(1)
    assert first == run(1) != run(2)
    assert first[0] != first[1]


def test_overrides_random_weights_and_buckets_by_hand(small, tmp_path):
    shutil.copy(f"{small}/config.json", tmp_path)
    changes = {"num_hidden_layers": 1, "vocab_size": 50257}
    buckets = {"prefill_buckets": [8, (16, 2)], "decode_buckets": [3], "minimal_buckets": True}
    given = {
        "tokenizer": GPT2,
        "hf_overrides": changes,
        "cache_dir": tmp_path / "cache",
        "execution": "eager",
    }
    with LLM(tmp_path, random_weights=True, disable_custom_kernels=True, **given, **buckets, **SMALL) as llm:
        assert len(llm.generate("Hello there", greedy(ignore_eos=True))[0].outputs[0].token_ids) == 12
        plan = llm.plan
    assert [shape["tokens"] for shape in plan["prefill_buckets"]] == [8, 16, plan["max_batch_prefill_tokens"]]
    assert ([shape["rows"] for shape in plan["decode_buckets"]], plan["sample_rows"]) == ([3, 8], [3, 8])
    assert plan["ranks"][0]["layers"] == [0, 0]
    assert (tmp_path / "cache").is_dir()


def test_chat_uses_the_models_template():
    stock = reference(SMOLLM)
    text = stock.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    with LLM(SMOLLM, **SMALL | {"dtype": torch.float32}) as llm:
        [one], two = llm.chat(QUESTION, greedy()), llm.chat([QUESTION] * 2, greedy())
    assert (one.prompt, two) == (text, [one, one])
    assert one.outputs[0].token_ids == stock.greedy(stock.tokenizer.encode(text), 12)
    assert "Paris" in one.outputs[0].text


@pytest.mark.release
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"])
def test_ranks_give_the_same_answers_and_beams_and_end_with_it(small, size):
    prompts, stock = [random_prompt(5 + 9 * at, at) for at in range(6)], Reference(small)
    before = psutil.Process().children()
    with LLM(small, **SMALL, **{size: 2}) as llm:
        results = llm.generate(prompts, greedy())
        [beams] = llm.generate(prompts[3], greedy(use_beam_search=True, best_of=3))
    assert [each.outputs[0].token_ids for each in results] == [stock.greedy(each, 12) for each in prompts]
    assert beams.outputs[0].token_ids == stock.greedy(prompts[3], 12, num_beams=3)
    assert psutil.Process().children() == before


@pytest.mark.release
def test_a_setting_that_the_ranks_refuse_is_named_in_the_exception(small):
    with pytest.raises(StartupError, match="--decode-buckets cannot have 999"):
        LLM(small, tensor_parallel_size=2, decode_buckets=[999])


def test_an_adapter_is_chosen_for_each_prompt(small, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    stock, prompt = Reference(small), random_prompt(20, 0)
    base = stock.greedy(prompt, 12)
    torch.manual_seed(0)
    peft.get_peft_model(stock.model, config).save_pretrained(tmp_path)
    with LLM(small, lora_adapters={"own": tmp_path}, **SMALL) as llm:
        plain, adapted = (
            each.outputs[0].token_ids
            for each in llm.generate([prompt] * 2, [greedy(), greedy(adapter_id="own")])
        )
    assert plain == base != adapted == stock.greedy_choices(prompt, adapted)


def test_a_failed_answer_or_a_lost_engine_loses_no_other_answer(tmp_path, monkeypatch):
    folder, poison = save_model(tmp_path), 300
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][poison], weights["lm_head.weight"][poison] = torch.nan, 0
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with LLM(folder, **SMALL | {"max_batch_size": 1}) as llm:
        bad, good = (each.outputs[0] for each in llm.generate([[5, poison], [5, 6]], greedy(3)))
        assert (bad.finish_reason, "NaN" in bad.error, good.finish_reason) == ("error", True, "length")
        step, steps = EngineCore.step, iter(range(4))
        monkeypatch.setattr(EngineCore, "step", lambda engine: [next(steps), step(engine)][1])
        results = llm.generate([[5, 6]] * 4, greedy(3))
        assert [each.outputs[0].finish_reason for each in results] == ["length", *["error"] * 3]
        with pytest.raises(RequestError, match="open a new LLM"):
            llm.generate([5, 6])


@pytest.mark.release
def test_the_docs_examples_run_and_a_program_that_closes_nothing_exits_cleanly():
    page = (Path(__file__).parents[3] / "docs" / "library.md").read_text()
    interrupt = f"""
import signal
left_open = LLM({GPT2!r})
signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(1)
try:
    left_open.generate(["a"] * 500, SamplingParams(max_tokens=900, ignore_eos=True))
except KeyboardInterrupt:
    print("then", left_open.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].finish_reason)
"""
    program = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)) + interrupt
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (run.returncode, "Traceback" in run.stderr) == (0, False), run.stderr
    assert all(each in run.stdout for each in ("Paris", "1871 28 32", "then length")), run.stdout


def test_a_chat_can_be_prefilled_and_a_stop_can_be_kept():
    stock, messages = reference(SMOLLM), [*QUESTION, {"role": "assistant", "content": "It is"}]
    ids = stock.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=True)
    with LLM(SMOLLM, execution="eager", warmup="off", **SMALL) as opened:
        [result] = opened.chat(messages, greedy(stop="capi", include_stop_str_in_output=True))
        [closed] = opened.chat(messages, greedy(0), continue_final_message=False)
    assert (result.prompt_token_ids, result.outputs[0].text) == (ids["input_ids"], " the capi")
    assert closed.prompt.endswith("It is<|im_end|>\n<|im_start|>assistant\n")
