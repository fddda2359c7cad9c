"""Blocks and states that come back from the host give the same bits as those that stayed on the device."""

import pytest

from families import BY_NAME
from small_models import greedy, open_engine, random_prompt, run, save_family, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.platforms.cpu import host
from tgi_server.protocol.errors import ConfigError

CHATS = 6


def first_turn(engine, number):
    """Returns the request of the chat's next turn."""
    [outputs] = run(engine, first := greedy(number, 66, 4))
    history = (*first.prompt_ids, *token_ids(outputs), *random_prompt(9, 100 + number))
    return greedy(number, 0, 4, prompt_ids=history)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama 3", {"execution": "graphs"}),
        ("Llama 3", {"disable_custom_kernels": True, "kv_cache_dtype": "int8"}),
        ("Gemma 3", {"kv_cache_dtype": "fp8_e4m3fn"}),
        pytest.param("DeepSeek 3", {}, marks=pytest.mark.release),
        ("Qwen 3.5", {}),
        pytest.param("Falcon", {}, marks=pytest.mark.release),
    ],
    ids=str,
)
def test_a_later_turn_has_the_same_bits_as_if_it_had_come_at_once(tmp_path, family, settings):
    folder = save_family(tmp_path, BY_NAME[family])
    limits = {"max_batch_total_tokens": 128, "max_batch_size": 1, "kv_offload_size": 2**23}
    engine = open_engine(folder, **limits | settings)
    later_turns, wanted = [], []
    for number in range(CHATS):
        later_turns.append(first_turn(engine, number))
        wanted += run(engine, later_turns[-1])
    assert engine.status().host_loaded_blocks == 0
    found = [run(engine, request)[0] for request in later_turns]
    assert [each[0].cached_tokens for each in found] == [64] * CHATS
    assert engine.status().host_loaded_blocks >= 3 * CHATS
    # Flat decode sums a row's blocks in the order of their places, with or without the tier.
    tolerance = 1e-5 if engine.plan.limits.compaction_blocks else 0
    for outputs, reference in zip(found, wanted, strict=True):
        assert token_ids(outputs) == token_ids(reference)
        logprobs = pytest.approx([each.token.logprob for each in reference], abs=tolerance, rel=0)
        assert [each.token.logprob for each in outputs] == logprobs


def test_a_tier_larger_than_the_hosts_memory_is_refused_before_the_weights_load(tmp_path):
    config = Config.from_settings(model_id=save_family(tmp_path, BY_NAME["Llama 3"]), kv_offload_size=2**50)
    with pytest.raises(ConfigError, match=r"--kv-offload-size needs .* on this host, which has"):
        create_engine_config(config)


def test_a_replica_restarts_although_the_others_tier_is_full(tmp_path, monkeypatch):
    def plan_one_of_two(size):
        folder = save_family(tmp_path, BY_NAME["Llama 3"])
        config = Config.from_settings(model_id=folder, kv_offload_size=size, data_parallel_size=2)
        return create_engine_config(
            config, rank_info=next(iter(ParallelLayout.of(config).rank_infos(1)))
        ).plan

    monkeypatch.setattr(host, "free_memory", lambda: 30 * 2**30)
    monkeypatch.setattr(host, "total_memory", lambda: 48 * 2**30)
    assert plan_one_of_two(20 * 2**30).host_tier.bytes == 20 * 2**30
    with pytest.raises(ConfigError, match=r"needs 56.00 GiB on this host, which has 48.00 GiB in all"):
        plan_one_of_two(28 * 2**30)
    with pytest.raises(ConfigError, match="That is what --kv-offload-size leaves"):
        plan_one_of_two(24 * 2**30)
