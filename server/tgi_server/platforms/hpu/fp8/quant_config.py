"""Parses the QUANT_CONFIG file, with the meanings that Intel Neural Compressor (INC) gives its keys."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tgi_server.protocol.errors import ConfigError

_LEGACY_KEYS = {"whitelist": "allowlist", "blacklist": "blocklist"}
_BOOLEAN_KEYS = ("dynamic_quantization", "fake_quant", "ignore_modules_wo_measures", "use_qdq")
# The first choice of each key is INC's default.
_CHOICES = {
    "mode": ("QUANTIZE", "MEASURE"),
    "observer": ("MAXABS",),
    "fp8_config": ("E4M3", "E5M2"),
}
# These keys are passed to INC unchanged.
_PASSED_THROUGH = ("scale_method", "scale_params", "scale_format", "device_for_scales", "measure_exclude")
# These keys are ignored, because the server decides on files and devices. `hp_dtype` follows --dtype.
_IGNORED = (
    *("method", "hp_dtype", "mod_dict", "measure_on_hpu", "recalc_scales", "calibration_sample_interval"),
    *("seperate_measure_files", "local_rank", "global_rank", "world_size", "dump_stats_xlsx_path"),
    "row_parallel_linear_allreduce_quantization",
)
_KNOWN = {*_BOOLEAN_KEYS, *_CHOICES, *_PASSED_THROUGH, *_IGNORED, *_LEGACY_KEYS.values(), "dump_stats_path"}
_FIXED_SCALES = ("UNIT_SCALE", "HW_ALIGNED_SINGLE_SCALE")


class _ModuleList(NamedTuple):
    """An allowlist or blocklist, which matches modules by type or by a pattern on the name."""

    types: tuple[str, ...] = ()
    names: tuple[re.Pattern[str], ...] = ()

    def matches(self, name: str) -> bool:
        return "linear" in self.types or any(pattern.search(name) for pattern in self.names)


class QuantConfig(NamedTuple):
    """The settings of a QUANT_CONFIG file."""

    measures: bool = False
    stats_path: str = "./hqt_output/measure"  # a folder and a file name prefix
    scale_method: str = "MAXABS_HW"  # PER_MODULE when the file gives a table of methods
    is_dynamic: bool = False
    skips_unmeasured: bool = False
    allowlist: _ModuleList = _ModuleList()
    blocklist: _ModuleList = _ModuleList()
    options: str = "{}"  # the JSON options that are passed to INC
    unknown_keys: tuple[str, ...] = ()

    @property
    def needs_statistics(self) -> bool:
        return not self.is_dynamic and self.scale_method not in _FIXED_SCALES

    @property
    def allows_scale_patching(self) -> bool:
        """Whether RUNTIME_SCALE_PATCHING may be set. INC rejects it with per-channel scales."""
        return not re.search("PCS|SMOOTHQUANT|PER_MODULE", self.scale_method)

    def selects(self, linear_name: str) -> bool:
        """Returns whether the allowlist and blocklist select this layer for quantization."""
        allowed = self.allowlist == _ModuleList() or self.allowlist.matches(linear_name)
        return allowed and not self.blocklist.matches(linear_name)


def read_quant_config(path: str) -> QuantConfig:
    try:
        # When given bytes, json detects the encoding and skips a byte-order mark.
        return _parse(json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_unique))
    except OSError as error:
        raise ConfigError(
            f"QUANT_CONFIG={path} cannot be read ({error.strerror}, from {Path.cwd()}): "
            "correct the path, or mount its folder into the container."
        ) from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ConfigError(f"QUANT_CONFIG={path} is not valid JSON ({error}): repair it.") from None
    except ValueError as error:
        raise ConfigError(f"QUANT_CONFIG={path} cannot be used: {error}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict, and rejects a key that is given twice with different values."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise ValueError(f'it gives "{key}" twice; keep one')
    return values


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Normalizes the keys of a JSON object, and drops its null values."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    pairs = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    return _unique([(_LEGACY_KEYS.get(key, key), item) for key, item in pairs])


def _parse(content: Any) -> QuantConfig:
    fields, defaults = _fields(content, "the whole file"), QuantConfig()
    if not fields.keys() & _KNOWN:
        raise ValueError('it has none of Intel Neural Compressor\'s keys; start from {"mode": "QUANTIZE"}')
    choices = {key: _choice(fields, key, allowed) for key, allowed in _CHOICES.items()}
    booleans = {key: _choice(fields, key, ("FALSE", "TRUE")) == "TRUE" for key in _BOOLEAN_KEYS}
    if booleans["fake_quant"]:
        raise ValueError('"fake_quant" is for training; remove it')
    stats_path = fields.get("dump_stats_path", defaults.stats_path)
    if not isinstance(stats_path, str) or not stats_path.strip():
        raise ValueError('"dump_stats_path" must be a path such as "./hqt_output/measure"')
    method = fields.get("scale_method", defaults.scale_method)
    if not isinstance(method, (str, dict)):
        raise ValueError('"scale_method" must be a name such as "maxabs_hw"')

    options = {key: fields[key] for key in _PASSED_THROUGH if key in fields}
    options["scale_method"] = method = method.strip().upper() if isinstance(method, str) else method
    options["fp8_config"] = choices["fp8_config"]
    options |= {key: "True" for key in ("dynamic_quantization", "use_qdq") if booleans[key]}
    return QuantConfig(
        measures=choices["mode"] == "MEASURE",
        stats_path=stats_path.strip(),
        scale_method=method if isinstance(method, str) else "PER_MODULE",
        is_dynamic=booleans["dynamic_quantization"],
        skips_unmeasured=booleans["ignore_modules_wo_measures"],
        allowlist=_module_list(fields, "allowlist"),
        blocklist=_module_list(fields, "blocklist"),
        options=json.dumps(options, sort_keys=True),
        unknown_keys=tuple(sorted(fields.keys() - _KNOWN)),
    )


def _choice(fields: dict[str, Any], key: str, allowed: tuple[str, ...]) -> str:
    text = str(fields.get(key, allowed[0])).strip().upper()
    if text not in allowed:
        raise ValueError(f'"{key}" is {json.dumps(fields[key])}; give {" or ".join(allowed)}')
    return text


def _module_list(fields: dict[str, Any], key: str) -> _ModuleList:
    lists = _fields(fields.get(key) or {}, f'"{key}"')
    if unknown := lists.keys() - {"types", "names"}:
        raise ValueError(f'"{key}" has "{min(unknown)}"; it takes "types" and "names"')
    types, names = (_strings(lists.get(part, []), f'"{part}" in "{key}"') for part in ("types", "names"))
    try:
        return _ModuleList(tuple(map(str.lower, types)), tuple(map(re.compile, names)))
    except re.error as error:
        raise ValueError(f'{error.pattern!r} in "{key}" is not a regular expression ({error})') from None


def _strings(value: Any, what: str) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        raise ValueError(f"{what} must be a list of strings")
    return [item.strip() for item in values if item.strip()]
