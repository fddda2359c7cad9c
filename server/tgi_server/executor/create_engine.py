"""Builds an engine."""

from collections.abc import Callable

from tgi_server.engine.beams import BeamSearch
from tgi_server.engine.core import EngineCore
from tgi_server.engine.plan_call import PlanCall
from tgi_server.engine.step import Runner
from tgi_server.model.engine_config import EngineConfig
from tgi_server.protocol.messages import EngineInfo


def load_runner(engine_config: EngineConfig) -> Runner:
    from tgi_server.worker.worker import load_rank

    return load_rank(engine_config).runner


def build_engine(
    engine_config: EngineConfig, make_runner: Callable[[EngineConfig], Runner] = load_runner
) -> tuple[EngineCore, EngineInfo]:
    """The engine is not yet warm."""
    from tgi_server.engine.structured_output import LLGuidanceCompiler

    (config, _, _, device, plan), info = engine_config, describe_engine(engine_config)
    runner = make_runner(engine_config)
    grammars = (
        None
        if config.sampling.disable_grammar_support
        else LLGuidanceCompiler(info.tokenizer, info.vocab_size)
    )
    depth = plan.mesh.pipeline if plan.mesh.pipeline > 1 else device.steps_in_flight
    eos_ids = frozenset(info.tokenizer.eos_ids)
    engine = EngineCore(config, plan, runner, eos_ids, depth, grammars)
    engine.plugins += BeamSearch(engine.scheduler, eos_ids, plan.limits.block_size), PlanCall(plan)
    return engine, info


def describe_engine(engine_config: EngineConfig) -> EngineInfo:
    from tgi_server.model.tokenizer import export_tokenizer, with_tokenizer_config

    config, checkpoint, _, _, plan = engine_config
    tokenizer = checkpoint.tokenizer()
    eos_ids = checkpoint.eos_ids(tokenizer)
    if plan.model.vision and config.model.tokenizer_override is None:
        tokenizer.chat_template = checkpoint.processor.chat_template or tokenizer.chat_template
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
        tokenizer=with_tokenizer_config(
            export_tokenizer(tokenizer, eos_ids), config.model.tokenizer_config_path
        ),
        image_token=checkpoint.image_token(tokenizer),
    )
