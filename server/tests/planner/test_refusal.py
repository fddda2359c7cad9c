"""The flags that a refusal gives do fit, when they are added to the command line as they are."""

import argparse
import re

import pytest

from model_configs import LLAMA_3_1_8B, config_folder
from tgi_server.config.arguments import add_flags, read_settings
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.planner import DoesNotFitError

# Two layers of 25 GiB each are quicker to inspect than a real model's many.
WIDE = LLAMA_3_1_8B | {
    "num_hidden_layers": 2,
    "hidden_size": 2**15,
    "intermediate_size": 112_640,
    "head_dim": 128,
}
WIDE |= {"vocab_size": 1024, "num_attention_heads": 256, "num_key_value_heads": 64}
FALLBACK = {"model_type": "falcon", "alibi": True, "multi_query": False, "vocab_size": 1024}
FALLBACK |= {"hidden_size": 2**15, "num_hidden_layers": 2, "num_attention_heads": 4}


def plan(folder, line):
    add_flags(parser := argparse.ArgumentParser())
    config, _ = read_settings(parser.parse_args(["--model-id", folder, *line.split()]), {})
    rank_info = ParallelLayout.of(config).rank_infos(0)[0]
    return create_engine_config(config, plan_only=True, rank_info=rank_info).plan


@pytest.mark.parametrize(
    ("config_json", "line", "expected"),
    [
        (WIDE, "--device-memory 48GiB", ["--num-shard 2", "--quantize fp8"]),
        (
            WIDE,
            "--device-memory 23GiB --sharded false",
            ["--sharded true --num-shard 4", "--sharded true --num-shard 2 --quantize fp8"],
        ),
        (
            WIDE,
            "--device-memory 64GiB --max-total-tokens 131072",
            ["--num-shard 2", "--quantize fp8", r"--max-total-tokens \d+"],
        ),
        # Its norms have a weight for each head, so tensor parallelism would be refused.
        (
            WIDE | {"model_type": "cohere", "use_qk_norm": True, "rope_scaling": None},
            "--device-memory 48GiB",
            ["--pipeline-parallel-size 2", "--quantize fp8"],
        ),
        (FALLBACK, "--device-memory 48GiB --max-batch-size 4", ["--quantize fp8"]),
        (WIDE, "--device-memory 80GiB --device cpu --dtype float32", ["--dtype bfloat16"]),
        (
            WIDE,
            "--device-memory 48GiB --max-batch-total-tokens 1000000000",
            [r"--num-shard 2 --max-batch-total-tokens \d+", r"--quantize fp8 --max-batch-total-tokens \d+"],
        ),
    ],
)
def test_each_remedy_of_a_refusal_gives_the_plan_that_it_promises(tmp_path, config_json, line, expected):
    folder = config_folder(tmp_path, config_json)
    with pytest.raises(DoesNotFitError) as refusal:
        plan(folder, line)
    remedies = str(refusal.value).partition("It fits with: ")[2].split("; or ")
    assert len(remedies) == len(expected), remedies
    for remedy, pattern in zip(remedies, expected, strict=True):
        flags, _, note = remedy.partition(" (")
        assert re.fullmatch(pattern, flags)
        context = plan(folder, f"{line} {flags}").limits.max_total_tokens
        assert f"{context} tokens in a request" in note or flags == f"--max-total-tokens {context}"


def test_a_refusal_says_when_no_flags_would_do(tmp_path):
    with pytest.raises(DoesNotFitError, match="No flags make it fit"):
        plan(config_folder(tmp_path, FALLBACK), "--device-memory 4GiB")
