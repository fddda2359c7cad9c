"""Serve, tune, and serve again."""

import json

import pytest

from harness import GPT2, SMALL_LIMITS, launch, run_command


@pytest.mark.release
def test_a_restart_pads_less_and_answers_the_same(tmp_path):
    flags = (*SMALL_LIMITS, "--compile-cache", str(tmp_path), "--disable-custom-kernels", "--warmup", "full")
    flags += ("--pad-sequence-to-multiple-of", "1", "--max-batch-size", "2")

    def serve(server):
        answer = server.token_ids("One two three four five six seven eight nine", max_new_tokens=4)
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        return answer, server.metric("tgi_padding_tokens_total")

    with launch(GPT2, *flags) as server:
        answer, padding = serve(server)
        server.wait_until(lambda: any(tmp_path.glob("shapes/*.json")))
    tuning = run_command(
        "text-generation-server", "plan", "--json", "--tune", "4", "--model-id", GPT2, *flags
    )
    plan = json.loads(tuning.stdout)
    assert len(plan["prefill_buckets"] + plan["decode_buckets"]) == 4
    with launch(GPT2, *flags) as server:
        assert serve(server) == (answer, 0) != (answer, padding)
