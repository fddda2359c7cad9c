"""`text-generation-server export` writes an artifact: a model with its plan and its compiled code.

Its workers are replicas, which divide the buckets between them through a shared compile cache.
"""

import asyncio
import contextlib
import fcntl
import importlib.metadata
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure
from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import Config
from tgi_server.config.groups import STORED_QUANTIZATIONS
from tgi_server.config.parallel import ParallelLayout, visible_cards
from tgi_server.config.paths import compile_cache
from tgi_server.entrypoints.engines import open_async_llm, wait_until_warm
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.model.artifacts import opening
from tgi_server.model.artifacts.manifest import (
    ADAPTERS,
    COMPILED,
    MANIFEST,
    MODEL,
    PLAN,
    UNFINISHED,
    Manifest,
    is_artifact,
    write_manifest,
)
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.utils.atomic_files import make_folder, sync, temporary_path, write_folder
from tgi_server.utils.version import VERSION

logger = logging.getLogger(__name__)

_TOKENIZER_CONFIG = "tokenizer_config.json"
# The manifest is first, so that a folder that is half cleared has none.
_PARTS = (MANIFEST, temporary_path(Path(MANIFEST)).name, PLAN, MODEL, COMPILED, ADAPTERS, _TOKENIZER_CONFIG)


def add_command(commands: Any) -> None:
    summary = "write a model, its plan and its compiled code to one folder, which then serves as --model-id"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    text = "replicas that compile at once (default: as many as the cards hold, or 1)"
    parser.add_argument("--workers", type=int, metavar="N", help=text)
    add_flags(parser)
    parser.set_defaults(
        run=lambda flags: asyncio.run(
            export(configure(flags, environment.variables()), flags.folder, flags.workers)
        )
    )


async def export(config: Config, folder: Path, workers: int | None, running: AsyncLLM | None = None) -> Path:
    """Writes the artifact. If `running` holds an accelerator, the compiled code is taken from it."""
    folder = folder.expanduser().absolute()
    refuse_settings({"--ray-address": config.parallel.ray_address}, "an artifact is compiled on this machine")
    refuse_settings(
        {"--adapter-dir": config.lora.adapter_dir}, "it is for the launcher, which compiles its slots"
    )
    refuse_settings(
        {"--draft-model": config.scheduler.draft_model},
        "an artifact holds one model, so give the draft to the launcher that serves it",
    )
    if opening.names_artifact(config):
        raise ConfigError(
            f"{config.model.model_id} is an artifact already: copy it, or export from the original."
        )
    if workers is not None and workers < 1:
        raise ConfigError("--workers must be at least 1.")
    try:
        with _exporting_to(folder):
            if running is None or running.model.info.device == "cpu":
                plan = await _compile(config, folder / COMPILED, workers)
            else:
                refuse_settings({"`workers`": workers}, "this LLM holds the device, and compiles by itself")
                plan = await _copy_compiled(running, config, folder / COMPILED)
            if plan["runner"] == "pooling":
                raise ConfigError(
                    f"{config.model.model_id} generates no text, and an artifact holds only a model that "
                    "does: serve it as it is, and keep its --compile-cache."
                )
            (folder / PLAN).write_text(json.dumps(plan, indent=1))
            await asyncio.to_thread(_write_model_and_manifest, config, folder, plan)
    except OSError as error:
        raise StartupError(f"The artifact cannot be written to {folder} ({error.strerror}).") from None
    logger.info("The artifact is in %s.", folder)
    return folder


@contextlib.contextmanager
def _exporting_to(folder: Path) -> Iterator[None]:
    """Marks the folder as unfinished from before its first file until after its last.

    Only a folder with that mark is cleared, as a user's own may well have a `model` or a `compiled`.
    """
    found = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if found and not (UNFINISHED in found and found <= {UNFINISHED, *_PARTS}):
        cause = ", as it holds a finished artifact" if MANIFEST in found and is_artifact(folder) else ""
        raise ConfigError(f"{folder} is not empty{cause}: name a new folder, or remove that one.")
    make_folder(folder)
    with (folder / UNFINISHED).open("a") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another export is writing to {folder}: wait for it.") from None
        except OSError:
            logger.debug("%s is on a file system without locks.", folder)
        sync(folder)
        for path in (folder / name for name in _PARTS if name in found):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (folder / COMPILED).mkdir()
        yield
        (folder / UNFINISHED).unlink()
    sync(folder)


async def _compile(config: Config, cache: Path, workers: int | None) -> dict[str, Any]:
    if "PT_HPU_RECIPE_CACHE_CONFIG" in environment.variables():
        logger.warning(
            "PT_HPU_RECIPE_CACHE_CONFIG sends the recipes elsewhere, so the artifact will have none."
        )
    cards = len(visible_cards(config, "hpu")) if config.platform.device in ("auto", "hpu") else 0
    count = workers or max(cards // ParallelLayout.of(config).replica_size, 1)
    logger.info("Compiling on %d replicas.", count)
    compiling = config.with_settings(
        compile_cache=str(cache), warmup="full", data_parallel_size=count, prefill_replicas=0
    )
    async with open_async_llm(compiling, multiprocess=True) as llm:
        return await llm.plan()


async def _copy_compiled(llm: AsyncLLM, config: Config, cache: Path) -> dict[str, Any]:
    await wait_until_warm(llm)
    others = shutil.ignore_patterns("artifacts", "shapes")
    await asyncio.to_thread(shutil.copytree, compile_cache(config), cache, ignore=others, dirs_exist_ok=True)
    return await llm.plan()


def _write_model_and_manifest(config: Config, folder: Path, plan: dict[str, Any]) -> None:
    environment.prepare_hub_client()
    from tgi_server.model.artifacts.weights import write_model  # these import torch
    from tgi_server.model.checkpoint import Checkpoint

    checkpoint, values, layout = Checkpoint(config), config.non_default_settings(), ParallelLayout.of(config)
    write_model(folder / MODEL, checkpoint, config, plan["dtype"])
    for number, files in enumerate(checkpoint.adapters.values()):
        write_folder(folder / ADAPTERS / str(number), files.by_name())
        values["lora_adapters"] = [f"{name}={ADAPTERS}/{at}" for at, name in enumerate(checkpoint.adapters)]
    if config.model.tokenizer_config_path is not None:
        shutil.copyfile(Path(config.model.tokenizer_config_path).expanduser(), folder / _TOKENIZER_CONFIG)
        values["tokenizer_config_path"] = _TOKENIZER_CONFIG
    # These only say how the checkpoint is stored, which the artifact's config tells for itself.
    if config.model.quantize in STORED_QUANTIZATIONS or (
        config.model.quantize == "fp8" and plan["device"] != "hpu"
    ):
        del values["quantize"]
    values |= {name: plan[name] for name in (*opening.PLANNED_LIMITS, "dtype")}
    settings, device_settings, limits = (
        {name: values[name] for name in names if name in values}
        for names in (opening.SETTINGS, opening.DEVICE_SETTINGS, opening.LIMITS)
    )
    manifest = Manifest(
        source=config.model.model_id + (f"@{checkpoint.sha}" if checkpoint.sha else ""),
        releases={"tgi-hpu": VERSION}
        | {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        device=plan["device"],
        replica=(layout.tensor, layout.pipeline),
        settings=settings,
        device_settings=device_settings,
        limits=limits,
        counts_cache_scales=True,
    )
    write_manifest(folder, manifest)
