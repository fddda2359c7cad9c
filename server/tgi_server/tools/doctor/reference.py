"""doctor's reference: stock transformers in float32, in a process that no device has patched."""

import inspect
import itertools
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.model.artifacts.opening import with_artifact
from tgi_server.planner.specs import ModelSpec
from tgi_server.platforms.cpu.host import core_quota, free_memory
from tgi_server.protocol.errors import StartupError
from tgi_server.tools.doctor.workload import Transcript

logger = logging.getLogger(__name__)

# This covers float32, and the stored weights beside it while they load.
_BYTES_PER_PARAMETER = 6
_CHUNK_TOKENS = 512
_FLOPS_PER_CORE = 30e9  # a cautious figure for matrix products in float32


class Comparison(NamedTuple):
    position: int
    token_id: int
    best_id: int
    gap: float  # the reference's log-probability of `best_id`, less that of `token_id`


def estimate_seconds(model: ModelSpec, tokens: int) -> float:
    """Returns roughly how long the reference needs on this host, for a prompt of that length."""
    experts = sum(each.inputs * each.outputs for each in model.linears if ".experts." in each.name)
    idle = experts * (1 - model.experts_per_token / model.experts) if model.experts else 0
    flops = tokens * (2 * (model.linear_parameters - idle) + tokens // 2 * model.attention_flops_per_pair)
    return flops / (_FLOPS_PER_CORE * (core_quota() or os.cpu_count() or 1))


def compare(
    config: Config, folder: str, parameters: int, transcripts: Sequence[Transcript]
) -> Iterator[list[Comparison]]:
    environment.export({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    logger.info("Running transformers on the CPU, as the reference.")
    is_tight = _BYTES_PER_PARAMETER * parameters > free_memory()
    from tgi_server.model.artifacts.weights import write_model  # these import torch
    from tgi_server.model.checkpoint import Checkpoint

    checkpoint = Checkpoint(config := with_artifact(config))
    whole, text = checkpoint.full_config, checkpoint.model_config
    if whole is not text:
        whole.text_config = text
    with tempfile.TemporaryDirectory() as scratch:
        # transformers would need other libraries to read these.
        if checkpoint.scheme or checkpoint.merged_adapter:
            write_model(Path(folder := f"{scratch}/model"), checkpoint, config, "float32", dequantizes=True)
        model = load_reference(
            folder, config.model.trust_remote_code, keep_stored_dtype=is_tight, config=whole
        )
        for transcript in transcripts:
            yield compare_one(model, transcript)


def load_reference(folder: str, trust_remote_code: bool, *, keep_stored_dtype: bool, **options: Any) -> Any:
    """Loads the stock model. With `keep_stored_dtype`, each weight is upcast only while it is used."""
    import torch
    import transformers
    from torch.nn.utils import parametrize

    from tgi_server.model.text_model import is_multimodal

    class Upcast(torch.nn.Module):
        def forward(self, weight: torch.Tensor) -> torch.Tensor:
            return weight.float()

    transformers.logging.disable_progress_bar()
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    options[keyword] = "auto" if keep_stored_dtype else torch.float32
    has_tower = is_multimodal(options.get("config"))
    auto_class = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, Upcast(), unsafe=True)
    return model.eval()


def compare_one(model: Any, transcript: Transcript) -> list[Comparison]:
    """Scores the engine's own tokens, so that a near tie does not make the two diverge."""
    prompt, answer = transcript
    logits = _last_logits(model, prompt + answer[:-1], len(answer))
    comparisons = [
        Comparison(len(prompt) + index, token_id, int(row.argmax()), float(row.max() - row[token_id]))
        for index, (row, token_id) in enumerate(zip(logits, answer, strict=True))
    ]
    if any(math.isnan(each.gap) for each in comparisons):
        raise StartupError("transformers itself gives NaN on this model: fetch its weights again.")
    return comparisons


def _last_logits(model: Any, token_ids: Sequence[int], count: int) -> Any:
    """Returns the last `count` tokens' logits. A long text goes in chunks, to bound the memory."""
    import torch
    from transformers import DynamicCache

    from tgi_server.model.hf_fallback import cache_argument
    from tgi_server.model.structure import long_rope_length

    # LongRoPE takes its factors from each call's last position, so chunks would not all get the same.
    is_whole = len(token_ids) <= _CHUNK_TOKENS or long_rope_length(model.config.get_text_config())
    ends = [len(token_ids)] if is_whole else range(len(token_ids), 0, -_CHUNK_TOKENS)[::-1]
    options: dict[str, Any] = {"use_cache": not is_whole}
    if not is_whole:
        options |= cache_argument(model, DynamicCache())
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = count
    with torch.inference_mode():
        for start, end in itertools.pairwise([0, *ends]):
            output = model(torch.tensor([token_ids[start:end]]), **options)
    return output.logits[0, -count:]
