"""Measures and quantizes with Intel Neural Compressor (INC).

INC works in a private folder, on a config written here. In the user's folder it would need to write, and
would reuse the scales that it left there earlier, even for another card or newer statistics. It swaps modules
by their class, so the chosen layers are the model's only nn.Linear, and it needs no list of names.
"""

import contextlib
import importlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from habana_frameworks.torch import core
from torch import nn

from tgi_server.config.config import Config
from tgi_server.layers.quantizer import Measurer, Quantizer
from tgi_server.platforms.hpu.fp8 import statistics
from tgi_server.platforms.hpu.fp8.quant_config import QuantConfig
from tgi_server.platforms.hpu.fp8.selection import Selection, unfit
from tgi_server.platforms.hpu.fp8.statistics import Statistics, UnfitError
from tgi_server.protocol.errors import ConfigError, StartupError

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": "BF16", "float32": "FP32"}
_STATS_NAME = "measure"
# Wide enough for rounding to 16 bits, and for most fine-tuning.
_WEIGHT_TOLERANCE = 0.05


class IncQuantizer(Quantizer):
    def __init__(self, config: Config, selection: Selection, dtype: str) -> None:
        assert selection.quant_config is not None
        self._config = config
        self._linears = frozenset(selection.linears)
        self._statistics = selection.statistics
        self._options = _options(selection.quant_config, "QUANTIZE", dtype)
        self._inc = _import_inc()
        # INC judges a config only as it converts, which would be after the weights have loaded.
        self._convert(nn.Sequential(nn.Linear(8, 8)))

    def wants_stock(self, name: str) -> bool:
        return name in self._linears

    def finish(self, model: nn.Module) -> None:
        if self._statistics is not None:
            self._check_weights(model, self._statistics)
        self._convert(model)
        model.requires_grad_(False)
        core.hpu_initialize(model, mark_only_scales_as_const=True)

    def _convert(self, model: nn.Module) -> None:
        with tempfile.TemporaryDirectory(prefix="tgi-inc-") as folder:
            if self._statistics is not None:
                shutil.copyfile(self._statistics.path, statistics.file_for_one_card(_stats_path(folder)))
            with _explained():
                self._inc.convert(model, _write_config(self._inc, self._options, folder))

    def _check_weights(self, model: nn.Module, measured: Statistics) -> None:
        """Models of one depth share their names, and INC's usual folder is the same for all."""
        weights = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters()}
        peaks = {
            name: measured.weight_peaks[name]
            for name in self._linears & {*measured.weight_peaks} & {*weights}
        }
        # A shard's slice may well lack the largest value.
        least = 0 if (self._config.parallel.num_shard or 1) > 1 else 1 - _WEIGHT_TOLERANCE
        strays = sum(
            not least * peak <= weights[name].abs().max().item() <= (1 + _WEIGHT_TOLERANCE) * peak
            for name, peak in peaks.items()
        )
        if 2 * strays > len(peaks):
            cause = f"{measured.path} was measured on other weights ({strays} of {len(peaks)} layers differ)"
            raise unfit(self._config, UnfitError(cause))


class IncMeasurer(Measurer):
    def __init__(self, quant_config: QuantConfig, linears: tuple[str, ...], dtype: str) -> None:
        self._linears = linears
        self._stats_path = quant_config.stats_path
        # How scales are made from the statistics has no part in measuring them.
        self._options = _options(QuantConfig(), "MEASURE", dtype)
        self._inc = _import_inc()
        _require_writable(statistics.file_for_one_card(self._stats_path).parent)
        self._folder = tempfile.TemporaryDirectory(prefix="tgi-inc-")

    def wants_stock(self, name: str) -> bool:
        return name in self._linears

    def finish(self, model: nn.Module) -> None:
        with _explained():
            self._inc.prepare(model, _write_config(self._inc, self._options, self._folder.name))
        self._model = model
        self._children = [(module, dict(module.named_children())) for module in model.modules()]

    def save(self) -> str:
        # INC names what it measured by walking the model, whose layers have been taken out to be run.
        for module, children in self._children:
            for name, child in children.items():
                module.add_module(name, child)
        with self._folder as folder:
            with _explained():
                self._inc.finalize_calibration(self._model)
            # INC does not report a file that it failed to write.
            try:
                measured = statistics.read(statistics.find(_stats_path(folder)))
                statistics.check_covers(measured, list(self._linears), [])
            except UnfitError as error:
                raise StartupError(f"Measuring failed, and nothing was replaced: {error}.") from None
            self._publish(_stats_path(folder))
        return str(statistics.file_for_one_card(self._stats_path))

    def _publish(self, private_path: str) -> None:
        for ending in (".npz", ".json", "_mod_list.json"):
            target = statistics.file_for_one_card(self._stats_path, ending)
            if target.exists():
                # Earlier files may have entries that only optimum-habana can measure.
                kept = target.with_name(f"{target.name}.{time.strftime('%Y%m%d-%H%M%S')}.bak")
                logger.info("The earlier %s is kept as %s.", target.name, target.rename(kept).name)
            shutil.copyfile(statistics.file_for_one_card(private_path, ending), target)


def _import_inc() -> Any:
    try:
        return importlib.import_module("neural_compressor.torch.quantization")
    except Exception as error:
        raise StartupError(
            f"QUANT_CONFIG needs Intel Neural Compressor, which does not load ({type(error).__name__}: "
            f"{error}). Run `pip install neural-compressor-pt`, or give --quantize fp8 in its place."
        ) from None


def _options(quant_config: QuantConfig, mode: str, dtype: str) -> dict[str, Any]:
    return json.loads(quant_config.options) | {
        "mode": mode,
        "observer": "maxabs",
        "hp_dtype": _DTYPES[dtype],
        "allowlist": {"types": ["Linear"], "names": []},
        "seperate_measure_files": False,  # INC's spelling; no rank in the files' names
    }


def _stats_path(folder: str) -> str:
    return str(Path(folder, _STATS_NAME))


def _write_config(inc: Any, options: dict[str, Any], folder: str) -> Any:
    path = Path(folder, "config.json")
    path.write_text(json.dumps(options | {"dump_stats_path": _stats_path(folder)}))
    return inc.FP8Config.from_json_file(str(path))


def _require_writable(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f'{folder} cannot be written: change "dump_stats_path" in QUANT_CONFIG.')


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("Intel Neural Compressor failed.", exc_info=True)
        raise StartupError(
            f"Intel Neural Compressor failed ({type(error).__name__}: {error}). Check QUANT_CONFIG, and that "
            "its release suits the Gaudi software, or give --quantize fp8 in its place."
        ) from error
