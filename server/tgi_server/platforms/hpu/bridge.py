"""Configures and loads Intel's PyTorch bridge, which reads its settings once, when torch is imported."""

import importlib
import importlib.metadata
import importlib.util
import logging
import re
import sys
from pathlib import Path

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.config.paths import compiled_folder
from tgi_server.platforms.hpu import driver
from tgi_server.platforms.hpu.fp8 import selection as fp8
from tgi_server.platforms.hpu.spec import Mode, choose_mode, hpu_dtype
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_RECIPE_CACHE_MEGABYTES = 8192
_CARD_TYPE_FILES = "class/accel/accel*/device/device_type"
_is_in_use = False


def is_in_use() -> bool:
    """Returns whether `load` has found a usable card in this process."""
    return _is_in_use


def is_installed() -> bool:
    return importlib.util.find_spec("habana_frameworks") is not None


def software_version() -> str | None:
    try:
        return importlib.metadata.version("habana-torch-plugin")
    except importlib.metadata.PackageNotFoundError:
        return None


def load(config: Config, cache: Path) -> str | None:
    """Loads the bridge without acquiring a card. Returns why no card can be used, or None on success."""
    global _is_in_use
    if not is_installed():
        return "Intel's Gaudi software (habana_frameworks) is not installed; the image has it"
    # Check the driver first: with an unsupported one, the bridge may hang or fail without giving the cause.
    problems = [finding for finding in driver.run_checks(software_version()) if finding.verdict != "pass"]
    if failure := next((finding for finding in problems if finding.verdict == "fail"), None):
        return f"{failure.detail}; {failure.fix}"
    mode = choose_mode(config)
    if "habana_frameworks.torch" not in sys.modules:
        _export_settings(config, mode, cache)
    try:
        importlib.import_module("torch")
        importlib.import_module("habana_frameworks.torch")
        hpu = importlib.import_module("habana_frameworks.torch.hpu")
        is_lazy = importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy()
        has_card = hpu.is_available() and hpu.device_count() > 0
    except Exception as error:
        return f"the Gaudi software does not load ({type(error).__name__}: {error})"
    if not has_card:
        return "none is visible; a container needs --runtime=habana, and the host a working hl-smi"
    for problem in problems:
        logger.warning("Continuing although %s: %s.", problem.detail, problem.fix)
    if is_lazy != mode.is_lazy:
        raise ConfigError(
            f"Execution {mode.execution} needs PT_HPU_LAZY_MODE={mode.is_lazy:d}, but torch was imported "
            "in the other mode: set the variable before the process starts."
        )
    _is_in_use = True
    return None


def _export_settings(config: Config, mode: Mode, cache: Path) -> None:
    # Always set the mode, because releases of the bridge differ in their default.
    environment.export({"PT_HPU_LAZY_MODE": f"{mode.is_lazy:d}"})
    defaults = {"PT_HPU_WEIGHT_SHARING": "0"}  # sharing costs memory once weights are quantized
    if mode.is_lazy:
        defaults["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    elif mode.execution == "compile":
        defaults["RUNTIME_SCALE_PATCHING"] = f"{fp8.allows_scale_patching(config):d}"
        defaults["FUSER_ENABLE_MULTI_THREADED_INVOCATIONS"] = "1"
    if "PT_HPU_RECIPE_CACHE_CONFIG" not in environment.variables():
        defaults["PT_HPU_RECIPE_CACHE_CONFIG"] = (
            f"{_recipe_folder(config, mode, cache)},false,{_RECIPE_CACHE_MEGABYTES}"
        )
    environment.export(defaults, override=False)


def _recipe_folder(config: Config, mode: Mode, cache: Path) -> Path:
    """Returns the cache folder for recipes, which are Gaudi's compiled graphs.

    Its name holds everything that invalidates a recipe, so different releases and cards can share a volume.
    """
    if "," in str(cache):
        raise ConfigError(
            f"The Gaudi software cannot keep recipes in {cache}: give a --compile-cache with no comma."
        )
    cards = sorted({path.read_text().strip() for path in Path("/sys").glob(_CARD_TYPE_FILES)})
    torch_version = f"torch{importlib.metadata.version('torch')}"
    parts = [
        software_version() or "unknown",
        torch_version,
        *cards,
        mode.execution,
        hpu_dtype(config),
        *fp8.cache_key(config),
    ]
    folder = compiled_folder(config, cache / "recipes" / re.sub(r"[^\w.+-]", "_", "-".join(parts)))
    folder.mkdir(parents=True, exist_ok=True)
    return folder
