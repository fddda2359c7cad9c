"""The host tier in a real server, whose ranks each keep their own part of the evicted blocks."""

import pytest

from harness import GPT2, launch, local_only, reference
from parallel_checks import PIPELINE, TENSOR

pytestmark = [local_only, pytest.mark.release]

LIMITS = ("--max-total-tokens", "128", "--max-batch-total-tokens", "256", "--kv-offload-size", "256MiB")


@pytest.mark.parametrize("flags", [(), (TENSOR, "2", PIPELINE, "2")], ids=" ".join)
def test_histories_four_times_the_cache_come_back_with_the_same_answers(flags):
    prompts = [reference(GPT2).prompt_ids(100, skip) for skip in range(11)]

    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 1}
        reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with launch(GPT2, *LIMITS, *flags) as server:
        first, again = list(map(complete, prompts)), list(map(complete, prompts))
        assert [cached for _, cached in first] == [0] * len(prompts)
        assert again == [(choices, 96) for choices, _ in first]
        assert server.metric("tgi_kv_offload_loaded_blocks_total") == 6 * len(prompts)
        assert server.metric("tgi_compilations_total", phase="serving") == 0
