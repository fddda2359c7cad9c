"""One real server for each kind of parallelism, on a tiny seeded model, checked against transformers.

`.ci/run` runs these. The shard protocol's server is in test_shard_ranks.py, and test_parallel.py has the
combinations and the real checkpoints.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import SMALL_LIMITS, launch, local_only, reference
from parallel_checks import DATA, LENGTHS, PIPELINE, TENSOR, assert_right_answers
from small_models import save_model

pytestmark = [pytest.mark.servers, local_only]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), vocab_size=50257)


def loaded_ranks(server):
    return sorted(map(int, re.findall(r"Rank (\d+) has loaded", server.log())))


def test_tensor_parallelism_also_with_a_grammar(model):
    stock = reference(model)
    prompt, free_prompt = stock.tokenizer.encode("Year"), stock.tokenizer.encode("Monday,")
    digits = [stock.tokenizer.convert_tokens_to_ids(digit) for digit in "0123456789"]
    # No token has both a digit and a semicolon, so the grammar allows exactly these in turn.
    grammar, allowed = {"type": "regex", "value": "([0-9];){4}"}, [digits, stock.tokenizer.encode(";")] * 4
    wanted = []
    for candidates in allowed:
        scores = stock.distributions(prompt + wanted)[-1]
        wanted.append(max(candidates, key=scores.__getitem__))

    with launch(model, *SMALL_LIMITS, TENSOR, "2") as server, ThreadPoolExecutor() as pool:
        assert loaded_ranks(server) == [0, 1]
        assert_right_answers(server, model)
        free = pool.submit(server.token_ids, "Monday,", max_new_tokens=60, ignore_eos=True)
        guided = server.generate("Year", grammar=grammar)
        assert [token["id"] for token in guided["tokens"][:-1]] == wanted
        assert guided["finish_reason"] == "eos_token"
        assert free.result() == stock.greedy(free_prompt, 60, eos_token_id=None)
        assert "Traceback" not in server.log()


def test_pipeline_parallelism_with_speculative_decoding(model):
    stock = reference(model)
    with launch(model, *SMALL_LIMITS, PIPELINE, "2", "--speculate", "2") as server:
        assert loaded_ranks(server) == [0, 1]
        assert_right_answers(server, model)
        # A model with random weights seldom repeats itself, unless a bias leaves it few tokens.
        favoured = stock.tokenizer.encode(" one two three")
        prompts = [favoured * 3, favoured[::-1] * 5]
        body = {"prompt": prompts, "max_tokens": 40, "temperature": 0}
        body["logit_bias"] = dict.fromkeys(favoured, 100)
        choices = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        bias = [[[token], 100.0] for token in favoured]
        wanted = [stock.greedy(prompt, 40, sequence_bias=bias) for prompt in prompts]
        assert [choice["text"] for choice in choices] == stock.tokenizer.batch_decode(wanted)
        assert 0 < server.metric("tgi_accepted_draft_tokens_total") < server.metric("tgi_draft_tokens_total")
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        assert "Traceback" not in server.log()


def test_data_parallelism(model):
    with launch(model, *SMALL_LIMITS, DATA, "2") as server:
        assert_right_answers(server, model)
        for replica in "01":
            assert server.metric("tgi_replica_generated_tokens_total", replica=replica) > 0
        assert "Traceback" not in server.log()


def test_disaggregated_prefill(model):
    with launch(model, *SMALL_LIMITS, DATA, "2", "--prefill-replicas", "1") as server:
        assert_right_answers(server, model)
        assert server.metric("tgi_replica_prefill_tokens_total", replica="0") > sum(LENGTHS)
        assert server.metric("tgi_replica_prefill_tokens_total", replica="1") == 0
        assert server.metric("tgi_handover_blocks_total") == 1 + sum(-(-length // 16) for length in LENGTHS)
        assert server.metric("tgi_handover_recomputed_blocks_total") == 0
        assert "Traceback" not in server.log()
