"""Each family's shards, on threads that stand in for cards, against transformers."""

import pytest
import transformers

from families import BY_NAME
from model_configs import LLAMA_3_1_70B, config_folder
from references import Reference
from shard_threads import serve_in_shards
from small_models import random_prompt, save_family, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.report import as_json
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.messages import Request

GIB = 2**30
IS_4 = transformers.__version__.startswith("4")
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "shards", "sizes"),
    [
        ("llama", 2, {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101}),
        ("llama", 4, {"tie_word_embeddings": True, "pad_token_id": 300}),
        ("llama", 4, {"num_key_value_heads": 1}),
        ("mistral", 2, {"sliding_window": 16}),
        ("qwen2", 2, {}),
        ("qwen3", 4, {"head_dim": 32}),
        ("phi3", 4, {"pad_token_id": 0}),
        ("gpt2", 4, {}),
        ("olmo2", 4, {}),
        ("opt", 2, {"ffn_dim": 64, "word_embed_proj_dim": 64}),
        ("mixtral", 2, {"num_local_experts": 4}),
        pytest.param(
            "qwen2_moe",
            2,
            QWEN_EXPERTS | {"shared_expert_intermediate_size": 30},
            marks=pytest.mark.skipif(IS_4, reason="needs transformers 5"),
        ),
    ],
)
def test_shards_give_the_answer_of_the_whole(tmp_path, monkeypatch, family, shards, sizes):
    check_shards(save_model(tmp_path, family, **sizes), shards, monkeypatch, execution="eager")


def check_shards(folder, shards, monkeypatch, **settings):
    # The vocabulary is odd, so the last two shards overlap. These ids lie at their edges.
    prompt = (*random_prompt(30, 0), 0, 75, 76, 150, 151, 225, 226, 227, 228, 299)
    request = Request(id=0, prompt_ids=prompt, max_new_tokens=8, score_prompt=True)
    first, *others = serve_in_shards(folder, shards, request, monkeypatch, **settings)
    scores = [score.logprob for score in (*first[0].prompt_scores, *(output.token for output in first))]
    stock = Reference(folder)
    assert token_ids(first) == stock.greedy_choices(prompt, token_ids(first))
    assert scores == pytest.approx(stock.logprobs([*prompt, *token_ids(first)]), abs=1e-3)
    assert all([each.token for each in outputs] == [each.token for each in first] for outputs in others)


@pytest.mark.parametrize(
    ("name", "shards", "settings"),
    [
        ("Qwen 3 MoE", 2, {}),
        ("Qwen 3 MoE", 4, {"execution": "eager", "disable_custom_kernels": True}),
        ("Qwen 2 MoE", 2, {"execution": "eager"}),
        ("gpt-oss", 2, {"execution": "eager"}),
        ("Llama 4", 2, {"execution": "eager"}),
        ("Nemotron-H", 2, {}),
    ],
)
def test_ranks_with_whole_experts_give_the_answer_of_the_whole(tmp_path, monkeypatch, name, shards, settings):
    uneven = {"num_experts": 5} if name.startswith("Qwen") else {}
    folder = save_family(tmp_path, BY_NAME[name], **uneven)
    check_shards(folder, shards, monkeypatch, splits_experts=True, **settings)


def rank_zero(folder, **settings):
    config = Config.from_settings(model_id=folder, **settings)
    rank_info = ParallelLayout.of(config).rank_infos(0)[0]
    return create_engine_config(config, plan_only=True, rank_info=rank_info).plan.model


def test_a_rank_plans_for_its_own_experts_at_their_whole_size(tmp_path):
    folder = save_family(tmp_path, BY_NAME["Qwen 3 MoE"], num_experts=6, moe_intermediate_size=24)
    linears = rank_zero(folder, num_shard=2, enable_expert_parallel=True).linears
    downs = [(each.name, each.inputs) for each in linears if ".0.mlp.experts." in each.name][2::3]
    assert downs == [(f"model.layers.0.mlp.experts.{number}.down_proj", 24) for number in range(3)]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Qwen 3.5", {}), ("Nemotron-H", {"n_groups": 2}), ("Nemotron-H", {"n_groups": 1}), ("LFM2", {})],
)
def test_each_rank_keeps_the_recurrent_states_of_its_own_heads(tmp_path, monkeypatch, name, sizes):
    folder = save_family(tmp_path, BY_NAME[name], **sizes)
    whole, half = (rank_zero(folder, num_shard=shards).states for shards in (1, 2))
    assert 2 * half[-1].bytes == whole[-1].bytes
    check_shards(folder, 2, monkeypatch)


def test_int8_shards_stay_close(tmp_path, monkeypatch):
    request = Request(id=0, prompt_ids=random_prompt(30, 0), max_new_tokens=1, score_prompt=True)
    [[output], _] = serve_in_shards(
        save_model(tmp_path), 2, request, monkeypatch, quantize="int8", execution="eager"
    )
    wanted = Reference(str(tmp_path)).logprobs(request.prompt_ids)
    scores = [score.logprob for score in output.prompt_scores]
    assert scores == pytest.approx(wanted, abs=0.15)
    assert scores != pytest.approx(wanted, abs=1e-3)


def plan_on_paper(folder, **settings):
    config = Config.from_settings(model_id=folder, device_memory=96 * GIB, **settings)
    return as_json(
        create_engine_config(
            config, plan_only=True, rank_info=ParallelLayout.of(config).rank_infos(0)[0]
        ).plan
    )


@pytest.mark.parametrize(
    ("family", "sizes", "settings", "message"),
    [
        (
            "llama",
            {"num_attention_heads": 12, "hidden_size": 96, "num_key_value_heads": 4},
            {"num_shard": 6},
            "one of 1, 2, 4, 12,",
        ),
        ("llama", {}, {"pipeline_parallel_size": 3}, "give 1 to 2"),
        ("llama", {}, {"num_shard": 2, "enable_expert_parallel": True}, "has no experts to divide"),
        (
            "gpt_bigcode",
            {},
            {"num_shard": 2},
            "cannot be honoured.* gpt_bigcode.* Use --pipeline-parallel-size",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(tmp_path, family, sizes, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_on_paper(save_model(tmp_path, family, **sizes), **settings)


def test_llama_70b_is_planned_on_eight_cards_from_its_config(tmp_path):
    folder = config_folder(tmp_path, LLAMA_3_1_70B)
    plan = plan_on_paper(folder, num_shard=4, pipeline_parallel_size=2, device_ids=tuple(range(7, -1, -1)))
    places = [(rank["card"], rank["layers"], rank["shard"]) for rank in plan["ranks"]]
    assert places == [(str(7 - n), [40 * (n // 4), 40 * (n // 4) + 39], n % 4) for n in range(8)]
    memories = [rank["memory_bytes"] for rank in plan["ranks"]]
    # Its published count of parameters; only the norms are held more than once.
    assert sum(memory["weights"] for memory in memories) == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert {memory["kv_cache"] for memory in memories} == {plan["kv_cache_tokens"] * 40 * 2 * 2 * 128 * 2}
    assert all(memory["total"] <= 96 * GIB for memory in memories)
