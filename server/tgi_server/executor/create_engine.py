"""The one way to build an engine, for the server, the library, `doctor`, `serve` and the tests.

torch is imported only inside the functions, since it must load after the device has been prepared.
"""

import json
import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tgi_server.engine.bucket_stats import BucketStats
from tgi_server.engine.core import EngineCore
from tgi_server.engine.structured_output import GrammarCompiler
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.report import describe
from tgi_server.protocol.messages import EngineInfo

if TYPE_CHECKING:
    from tgi_server.executor.rendezvous import ReplicaGroup
    from tgi_server.worker.worker import Worker

logger = logging.getLogger(__name__)


def create_engine(
    engine_config: EngineConfig,
    worker: "Worker | None" = None,
    group: "ReplicaGroup | None" = None,
    *,
    records_bucket_stats: bool = False,
) -> EngineCore:
    """Loads the model, and returns an engine that is not yet warm.

    A replica of several ranks gives the first rank's `worker`, and the `group` that it has joined. A server
    records bucket statistics for `plan --tune`.
    """
    from tgi_server.executor.executor import ReplicaExecutor
    from tgi_server.model.identity import fingerprint_model
    from tgi_server.model.lora.sources import adapter_startup_errors
    from tgi_server.worker.worker import Worker

    config, checkpoint, _, _, plan = engine_config
    for name, text in describe(plan):
        logger.info("%s: %s", name.strip(), text)
    info = engine_info(engine_config)  # before the weights load, so that a bad tokenizer shows at once
    worker = worker or Worker(engine_config)
    worker.load_model()
    executor = ReplicaExecutor(worker, group.accept_workers() if group else ())
    versions = {name: files.version() for name, files in checkpoint.adapters.items()}
    pooling = {
        model.task: model.info(each.max_tokens)
        for model, each in zip(checkpoint.pooling_models, plan.pooling, strict=True)
    }
    info = replace(
        info, model_fingerprint=fingerprint_model(engine_config), adapters=versions, pooling=pooling
    )
    has_grammars = plan.generates and not config.sampling.disable_grammar_support
    grammars = GrammarCompiler(info.tokenizer, info.vocab_size) if has_grammars else None
    stats = BucketStats(config, plan) if records_bucket_stats and plan.generates else None
    engine = EngineCore(config, plan, info, executor, grammars, stats)
    for name, files in checkpoint.adapters.items():
        with adapter_startup_errors(name):
            engine.lora.add(files)
    return engine


def engine_info(engine_config: EngineConfig) -> EngineInfo:
    """Returns what can be told of an engine before its weights load."""
    from tgi_server.model.draft.checkpoint import draft_errors
    from tgi_server.model.tokenizer import export_tokenizer, with_tokenizer_config

    config, checkpoint, _, _, plan = engine_config
    tokenizer = checkpoint.tokenizer()
    if checkpoint.draft is not None:
        with draft_errors(config):
            checkpoint.draft.check_tokenizer(tokenizer.get_vocab())
    eos_ids = checkpoint.eos_ids(tokenizer)
    if plan.model.vision and config.model.tokenizer_override is None:
        templates = checkpoint.processor.chat_template, tokenizer.chat_template
        # Where images are optional, a text gets the same prompt with them and without.
        first, second = templates[::-1] if checkpoint.tower and checkpoint.tower.is_optional else templates
        tokenizer.chat_template = first or second
    files = with_tokenizer_config(export_tokenizer(tokenizer, eos_ids), config.model.tokenizer_config_path)
    files = replace(files, template_defaults=json.loads(config.model.default_chat_template_kwargs or "{}"))
    if config.model.chat_template is not None:
        files = replace(files, chat_template=config.model.chat_template, tool_template=None)
    return EngineInfo(
        model_id=config.model.model_id,
        model_sha=checkpoint.sha,
        dtype=plan.device.dtype,
        device=plan.device.name,
        execution=plan.device.execution,
        vocab_size=plan.model.vocab_size,
        max_input_tokens=plan.limits.max_input_tokens,
        max_total_tokens=plan.limits.max_total_tokens,
        max_batch_prefill_tokens=plan.limits.max_batch_prefill_tokens,
        max_batch_total_tokens=plan.limits.max_batch_total_tokens,
        max_batch_size=plan.limits.max_batch_size,
        tokenizer=files,
        sampling_defaults=checkpoint.sampling_defaults()
        if config.sampling.generation_config == "auto"
        else {},
        generates=plan.generates,
        training_tokens=plan.model.adapters.training_tokens,
        image_token=checkpoint.image_token(tokenizer),
        image_marker=checkpoint.image_marker(tokenizer),
        image_expansion=checkpoint.image_expansion(tokenizer),
        image_refusal=checkpoint.image_refusal,
    )
