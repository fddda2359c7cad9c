"""Times a seeded hybrid of gated delta net and attention layers against transformers' `generate`."""

import random
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine, save_model
from tgi_server.protocol.messages import Request

# The layers of Qwen3.5-0.8B, of which every fourth attends.
_SIZES = {
    "vocab_size": 32768,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
_MODEL_TYPE = "qwen3_5_text"


def measure_hybrid(layers: int, workload: Workload) -> Figures:
    """Both compute in float32, because transformers' 16-bit kernels are slower on most CPUs."""
    if _MODEL_TYPE not in transformers.CONFIG_MAPPING:
        raise BenchmarkError("This mode needs a release of transformers 5 that has Qwen 3.5.")
    with tempfile.TemporaryDirectory() as scratch:
        config = transformers.AutoConfig.for_model(_MODEL_TYPE, num_hidden_layers=layers, **_SIZES)
        save_model(config, Path(scratch), workload.seed)
        engine = open_engine(Path(scratch), workload)
        stock = transformers.AutoModelForCausalLM.from_pretrained(scratch).float().eval()
    chance, rows = random.Random(workload.seed), {}
    for run in range(workload.runs + 1):  # run 0 is the warm-up
        length, new_tokens = workload.input_tokens or 0, workload.output_tokens if run else 2
        prompts = [chance.choices(range(config.vocab_size), k=length) for _ in range(workload.streams)]
        started = time.perf_counter()
        for number, prompt in enumerate(prompts):
            engine.add(
                Request(id=number, prompt_ids=tuple(prompt), max_new_tokens=new_tokens, ignore_eos=True)
            )
        while engine.has_work:
            if errors := [output.error for output in engine.step().outputs if output.error]:
                raise BenchmarkError(f"A request failed: {errors[0]}")
        ours, token_ids = time.perf_counter() - started, torch.tensor(prompts)
        options = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
        stock.generate(token_ids, attention_mask=torch.ones_like(token_ids), **options)
        theirs = time.perf_counter() - started - ours
        if run:
            rows[f"run {run}"] = {"tgi-hpu": ours, "transformers": theirs, "Ratio": theirs / ours}
    return {"Seconds for all the streams": rows}
