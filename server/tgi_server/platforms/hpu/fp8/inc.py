"""Calibrates and quantizes with Intel Neural Compressor (INC).

INC runs in a temporary folder, with a config that is written here. In the user's folder it would need write
access, and it would reuse scales from an earlier run even for another card or newer statistics.

INC replaces modules by class. The selected layers are the model's only nn.Linear modules, so it needs no list
of names.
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
from tgi_server.layers.quantization.method import Calibrator, LinearMethod
from tgi_server.platforms.hpu.fp8 import statistics
from tgi_server.platforms.hpu.fp8.quant_config import QuantConfig
from tgi_server.platforms.hpu.fp8.selection import Selection, statistics_error
from tgi_server.platforms.hpu.fp8.statistics import Statistics, StatisticsError
from tgi_server.protocol.errors import ConfigError, StartupError

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": "BF16", "float32": "FP32"}
_STATS_NAME = "measure"
# This tolerance allows for rounding to 16 bits, and for most fine-tuning.
_WEIGHT_TOLERANCE = 0.05


class IncMethod(LinearMethod):
    """Converts the selected linear layers to FP8 with INC, as QUANT_CONFIG describes."""

    needs_stock_linears = True

    def __init__(self, config: Config, selection: Selection, dtype: str) -> None:
        assert selection.quant_config is not None
        self._config = config
        self._linears = frozenset(selection.linears)
        self._statistics = selection.statistics
        self._options = _options(selection.quant_config, "QUANTIZE", dtype)
        self._inc = _import_inc()
        # INC validates its config only when it converts, so convert a dummy layer before the weights load.
        self._convert(nn.Sequential(nn.Linear(8, 8)))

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
            with _translate_inc_errors():
                self._inc.convert(model, _write_config(self._inc, self._options, folder))

    def _check_weights(self, model: nn.Module, measured: Statistics) -> None:
        """Rejects statistics that were measured on different weights.

        Models of the same depth have the same layer names, and INC's default folder is the same for all.
        """
        weights = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters()}
        peaks = {
            name: measured.weight_peaks[name]
            for name in self._linears & {*measured.weight_peaks} & {*weights}
        }
        # A tensor-parallel rank's slice may not contain the largest value, so it has no lower bound.
        min_ratio = 0 if (self._config.parallel.num_shard or 1) > 1 else 1 - _WEIGHT_TOLERANCE
        mismatches = sum(
            not min_ratio * peak <= weights[name].abs().max().item() <= (1 + _WEIGHT_TOLERANCE) * peak
            for name, peak in peaks.items()
        )
        if 2 * mismatches > len(peaks):
            cause = (
                f"{measured.path} was measured on other weights ({mismatches} of {len(peaks)} layers differ)"
            )
            raise statistics_error(self._config, StatisticsError(cause))


class IncCalibrator(Calibrator):
    """Collects INC's calibration statistics while the unquantized model runs."""

    def __init__(self, quant_config: QuantConfig, linears: tuple[str, ...], dtype: str) -> None:
        self.linears = linears
        self._stats_path = quant_config.stats_path
        # The scale method does not affect the statistics, so the default options are used.
        self._options = _options(QuantConfig(), "MEASURE", dtype)
        self._inc = _import_inc()
        _require_writable(statistics.file_for_one_card(self._stats_path).parent)
        self._folder = tempfile.TemporaryDirectory(prefix="tgi-inc-")

    def finish(self, model: nn.Module) -> None:
        with _translate_inc_errors():
            self._inc.prepare(model, _write_config(self._inc, self._options, self._folder.name))
        self._model = model
        self._children = [(module, dict(module.named_children())) for module in model.modules()]

    def save(self) -> str:
        # INC finds the layers' names by walking the model, so put back the layers that the runner took out.
        for module, children in self._children:
            for name, child in children.items():
                module.add_module(name, child)
        with self._folder as folder:
            with _translate_inc_errors():
                self._inc.finalize_calibration(self._model)
            # INC does not report a failed write, so read the file back.
            try:
                measured = statistics.read(statistics.find(_stats_path(folder)))
                statistics.check_covers(measured, list(self.linears), [])
            except StatisticsError as error:
                raise StartupError(f"Measuring failed, and nothing was replaced: {error}.") from None
            self._publish(_stats_path(folder))
        return str(statistics.file_for_one_card(self._stats_path))

    def _publish(self, temporary_path: str) -> None:
        """Copies the statistics to the user's folder, and keeps any earlier files as backups."""
        for ending in (".npz", ".json", "_mod_list.json"):
            target = statistics.file_for_one_card(self._stats_path, ending)
            if target.exists():
                # Earlier files may have entries that only optimum-habana can measure.
                backup = target.with_name(f"{target.name}.{time.strftime('%Y%m%d-%H%M%S')}.bak")
                logger.info("The earlier %s is kept as %s.", target.name, target.rename(backup).name)
            shutil.copyfile(statistics.file_for_one_card(temporary_path, ending), target)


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
        "seperate_measure_files": False,  # INC's spelling; keeps the rank out of file names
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
def _translate_inc_errors() -> Iterator[None]:
    """Turns any exception from INC into a StartupError that suggests a fix."""
    try:
        yield
    except Exception as error:
        logger.debug("Intel Neural Compressor failed.", exc_info=True)
        raise StartupError(
            f"Intel Neural Compressor failed ({type(error).__name__}: {error}). Check QUANT_CONFIG, and that "
            "its release matches the Gaudi software, or give --quantize fp8 in its place."
        ) from error
