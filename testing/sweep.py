"""Runs every text-generating architecture of the installed transformers, shrunk, and compares the answers.

Each must equal transformers, or be refused from its config alone. docs/architectures.md is the output of
`PYTHONPATH=server/tests python testing/sweep.py`, and a release test compares each architecture with it.
"""

import re
import tempfile
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from architectures import default_config, shrunk
from shard_threads import serve_in_shards
from small_models import VOCABULARY, greedy, open_engine, run, seeded, small_tokenizer, token_ids
from tgi_patches.sparse_attention import has_indexer
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.vision.families import VISION_TOWERS
from tgi_server.protocol.errors import ConfigError, StartupError

DOCS = Path(__file__).parents[1] / "docs" / "architectures.md"
TOLERANCE = 1e-3
_MAX_PARAMETERS = 50_000_000
_LIMITS = {"max_total_tokens": 128, "max_batch_prefill_tokens": 40, "max_batch_total_tokens": 160}
_HEADINGS = {
    "paged": "Served by the paged runner",
    "short": "Served within the budget of their sparse attention",
    "fallback": "Served by the fallback runner",
    "refused": "Refused",
    "not run": "Not tested",
}
# A refusal is listed under the first of these patterns that it matches.
_CAUSES = {
    "recurrent state": "It keeps a recurrent state of another kind",
    "sparse attention": "Its sparse attention compresses or changes its keys",
    "an encoder|speech|vision model": "It is an encoder, an encoder-decoder, or not for text",
    "position_ids": "Its positions do not come from `position_ids`",
    "position_bias": "Its attention adds a learned bias to the scores",
    "branches on tensor values": "Its step branches on tensor values, as experts outside the interface do",
    "": "Another cause, which the error gives",
}
_WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


class Outcome(NamedTuple):
    verdict: str  # paged, short, fallback, refused, or "not run" if transformers cannot run the shrunk model
    detail: str = ""


def model_types():
    """Leaves out the families that cannot be served without a processor, which have their own tests."""
    need_processor = {name for name, tower in VISION_TOWERS.items() if not tower.is_optional}
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_WRAPPERS} - need_processor)


def save_shrunk(config, folder):
    """Saves a seeded checkpoint in bfloat16, and returns it as transformers loads it in float32."""
    is_wrapper = config.model_type in _WRAPPERS
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    small = shrunk(config)
    with torch.device("meta"):
        if (count := auto.from_config(small).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    seeded(auto.from_config(small)).bfloat16().save_pretrained(folder)
    small_tokenizer(VOCABULARY).save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager", torch_dtype=torch.float32).eval()


def check(config, folder, **settings):
    """Returns what the server does with an architecture, or raises an error if that is wrong."""
    try:
        stock = save_shrunk(config() if callable(config) else config, folder)
        _distributions(stock, range(3, 100))
    except Exception as error:
        return Outcome("not run", f"{type(error).__name__}: {error}".strip().partition("\n")[0])
    settings = {"dtype": "float32", "disable_custom_kernels": True, **_LIMITS, **settings}
    try:
        create_engine_config(Config.from_settings(model_id=str(folder), **settings), plan_only=True)
    except StartupError as error:
        return Outcome("refused", str(error).replace(str(folder), "It"))
    engine = open_engine(str(folder), 2, **settings)
    # The first runs alone. One of the crowd then hits its prefix, and the last outgrow the cache together.
    first = greedy(0, 50, 4, score_prompt=True)
    crowd = [greedy(number, length, 6) for number, length in enumerate([1, 15, 17, 70], start=1)]
    crowd.insert(0, greedy(5, 0, 6, prompt_ids=(*first.prompt_ids[:49], 7, 8)))
    for requests in ([first], crowd, [greedy(number, 3 + number, 40) for number in range(6, 10)]):
        for request, outputs in zip(requests, run(engine, *requests), strict=True):
            assert not outputs[-1].error, outputs[-1].error
            compare(stock, request, outputs)
    is_paged = engine.plan.model.runner == "paged"
    assert engine.status().prefix_hit_tokens
    assert engine.status().preemptions or not is_paged
    if not is_paged:
        return Outcome("fallback")
    return Outcome("short" if has_indexer(stock) else "paged", _check_two_ranks(stock, folder, first))


def _check_two_ranks(stock, folder, request):
    """Returns the reason why tensor parallelism is refused, or nothing if both ranks are right."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        try:
            ranks = serve_in_shards(str(folder), 2, request, monkeypatch, dtype="float32", execution="eager")
        except ConfigError as error:
            return str(error)
    for outputs in ranks:
        compare(stock, request, outputs)
    return ""


def _distributions(stock, ids):
    with torch.no_grad():
        return stock(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].float().log_softmax(-1)


def compare(stock, request, outputs):
    ids = [*request.prompt_ids, *token_ids(outputs)]
    table = _distributions(stock, ids[:-1])
    scores = [each.logprob for each in (*outputs[0].prompt_scores, *(output.token for output in outputs))]
    wanted = table[range(len(table)), ids[1:]]
    error = (torch.tensor(scores) - wanted[-len(scores) :]).abs().max()
    assert error <= TOLERANCE, f"the log-probabilities differ by {error:.2g}"
    assert (table.amax(-1) - wanted)[-len(outputs) :].max() <= TOLERANCE, "the answer is not the greedy one"


def check_type(model_type, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return check(lambda: default_config(model_type), Path(folder), **settings)


def documented():
    """Returns the verdict that the docs give for each architecture."""
    sections = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", DOCS.read_text(), re.MULTILINE))
    return {
        name: verdict
        for verdict, heading in _HEADINGS.items()
        for line in sections[heading].splitlines()
        for name in re.findall(r"`(\w[\w.-]+)`", line.rstrip(" |").rpartition("|")[2])
    }


def page(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    served, ran = counts["paged"] + counts["short"] + counts["fallback"], len(outcomes) - counts["not run"]
    introduction = (
        f"transformers {transformers.__version__} has {len(outcomes)} architectures that generate text, "
        "besides those [that need a processor](models.md). Each is shrunk to a small seeded checkpoint, "
        f"and transformers runs {ran} of those. tgi-hpu serves {served}, with log-probabilities within "
        f"{TOLERANCE} of transformers' in float32: alone, in a batch, after a prefix cache hit and after "
        "preemption. It refuses the others from their configs. A multimodal architecture is tested on text."
    )
    names, causes = defaultdict(list), defaultdict(list)
    for name, (verdict, detail) in outcomes.items():
        names[verdict].append(f"`{name}`" + "†" * bool(detail and verdict in ("paged", "short")))
        if verdict == "refused":
            causes[next(text for pattern, text in _CAUSES.items() if re.search(pattern, detail))].append(name)
    texts = {verdict: _wrapped(", ".join(each)) for verdict, each in names.items()}
    rows = [f"| {cause} | `{'`, `'.join(causes[cause])}` |" for cause in _CAUSES.values() if cause in causes]
    texts["refused"] = "\n".join(["| Cause | Architectures |", "|---|---|", *rows])
    texts["paged"] = (
        "Those marked † refuse `--num-shard`. The others give the same answers on two ranks.\n\n"
        + texts["paged"]
    )
    texts["short"] = (
        "These use the paged runner, with [a context of at most that budget](models.md#sparse-attention).\n\n"
        + texts["short"]
    )
    texts["not run"] = (
        f"transformers cannot run these on text alone, as they are shrunk.\n\n{texts['not run']}"
    )
    sections = (f"## {heading}\n\n{texts[verdict]}" for verdict, heading in _HEADINGS.items())
    note = "Each is tested with its default config, so run `plan` to check a real checkpoint."
    return "\n\n".join(["# Architectures", _wrapped(f"{introduction} {note}"), *sections])


def _wrapped(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


if __name__ == "__main__":
    print(page({name: check_type(name) for name in model_types()}))
