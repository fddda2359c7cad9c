"""Draft models through the library and the launcher: on real weights, and split over ranks."""

import importlib.util

import pytest

from draft_models import save_eagle3, save_with_mtp
from families import BY_NAME
from harness import launch, local_only
from references import SMOLLM
from small_models import VOCABULARY, greedy, open_engine, run, save_model, small_tokenizer, token_ids
from tgi_server import LLM, SamplingParams
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.messages import Sampling

pytestmark = local_only

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
LIMITS = {"max_total_tokens": 128, "max_batch_size": 2, "max_batch_prefill_tokens": 64}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
PROMPT = "one two three"
QUESTIONS = ["Write a Python function that reverses a string.", "Why is the sky blue?"]


@pytest.mark.release
def test_smollm2_360m_with_135m_as_its_draft_gives_the_same_tokens_and_compiles_nothing():
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = [{"temperature": 0}, {"temperature": 0.8, "seed": 5, "frequency_penalty": 0.2}]
    cases = [(chat, each | {"max_tokens": 24}) for chat in chats for each in options]
    with LLM(TARGET, **LIMITS, warmup="off") as llm:
        plain = [llm.chat(chat, SamplingParams(**each), use_tqdm=False)[0].outputs[0] for chat, each in cases]
    flags = "--draft-model", SMOLLM, "--speculate", "3", "--warmup", "full"
    with launch(TARGET, *FLAGS, *flags) as server:
        for (chat, each), wanted in zip(cases, plain, strict=True):
            reply = server.http.post("/v1/chat/completions", json={"messages": chat, **each}).json()
            assert reply["choices"][0]["message"]["content"] == wanted.text
            assert reply["usage"]["completion_tokens"] == len(wanted.token_ids)
        accepted, drafts = (server.metric(f"tgi_{name}draft_tokens_total") for name in ("accepted_", ""))
        assert drafts / 4 < accepted < drafts
        assert server.metric("tgi_compilations_total", phase="serving") == 0


def eagle3(folder):
    target = save_model(folder / "target", num_hidden_layers=6)
    save_eagle3(folder / "head", target, "original")
    return target, str(folder / "head")


def mtp(folder):
    save_with_mtp(folder, "deepseek_v3", "deepseek", **BY_NAME["DeepSeek 3"].config)
    return str(folder), "mtp"


def three_heads(folder):
    """Two ranks cannot split this draft, so each has the whole of it."""
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3, "vocab_size": 320}
    return save_model(folder / "a"), save_model(folder / "b", tokenizer=small_tokenizer(VOCABULARY), **sizes)


@pytest.mark.release
@pytest.mark.parametrize(
    ("save", "flag"),
    [
        *((save, "--num-shard=2") for save in (eagle3, mtp, three_heads)),
        (eagle3, "--execution=compile"),
        (eagle3, "--device=xla"),
    ],
)
def test_a_server_drafts_and_answers_as_one_rank_on_the_cpu_does(save, flag, tmp_path):
    if "xla" in flag and not importlib.util.find_spec("torchax"):
        pytest.skip("needs the xla extra")
    target, draft = save(tmp_path)
    options = {"max_tokens": 24, "temperature": 1, "seed": 1, "logit_bias": dict.fromkeys((64, 66, 68), 12)}
    # Where steps overlap, the first decode step starts before there is a token to draft from.
    engine = open_engine(target, 2 if "xla" in flag else 1, draft_model=draft, speculate=3, **LIMITS)
    tokenizer = small_tokenizer(VOCABULARY)
    sampling = Sampling(temperature=1, seed=1, bias_ids=(64, 66, 68), biases=(12.0,) * 3)
    [wanted] = run(engine, greedy(0, 0, 24, prompt_ids=tuple(tokenizer.encode(PROMPT)), sampling=sampling))
    drafting = "--draft-model", draft, "--speculate=3", "--warmup=off", "--engine-stall-timeout=600"
    with launch(target, *FLAGS, *drafting, flag) as server:
        reply = server.http.post("/v1/completions", json={"prompt": PROMPT, **options})
        assert reply.json()["choices"][0]["text"] == tokenizer.decode(token_ids(wanted))
        assert server.metric("tgi_accepted_draft_tokens_total") == engine.status().accepted_draft_tokens > 0


@pytest.mark.release
def test_the_library_takes_vllms_speculative_config_and_exports_no_draft(tmp_path):
    folder = save_model(tmp_path / "model")
    with LLM(folder, **LIMITS, speculative_config={"model": folder, "num_speculative_tokens": 2}) as llm:
        assert (llm.plan["speculate"], llm.plan["draft_model"]) == (2, folder)
        assert llm.plan["memory_bytes"]["draft"] > llm.plan["memory_bytes"]["weights"]
        with pytest.raises(ConfigError, match="--draft-model cannot be honoured: an artifact"):
            llm.export(tmp_path / "artifact")
