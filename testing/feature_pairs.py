"""The feature-compatibility matrix as test cases and as tables.

`python testing/feature_pairs.py` rewrites the tables of docs/compatibility.md.
"""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

from tgi_server.config import compatibility as matrix
from tgi_server.config.compatibility import CONFLICTS, DEVICES, FEATURES, Launch
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout

PAGE = Path(__file__).parent.parent / "docs" / "compatibility.md"
_TABLES_START = "<!-- The rest of this page is written by `python testing/feature_pairs.py`. -->\n"

# Settings that turn each feature on. The model decides those that have none.
SETTINGS = {
    matrix.TENSOR_PARALLEL: {"num_shard": 2},
    matrix.PIPELINE_PARALLEL: {"pipeline_parallel_size": 2},
    matrix.DATA_PARALLEL: {"data_parallel_size": 2},
    matrix.DISAGGREGATED_PREFILL: {"data_parallel_size": 2, "prefill_replicas": 1},
    matrix.RAY: {"ray_address": "auto"},
    matrix.DEVICE_IDS: {"device_ids": tuple(sorted(os.sched_getaffinity(0))[:2])},
    matrix.SPECULATION: {"speculate": 3},
    matrix.DRAFT_MODEL: {"speculate": 3, "draft_model": "small"},
    matrix.QUANTIZED_DRAFT: {"speculate": 3, "draft_model": "small", "draft_quantize": "int4"},
    matrix.LORA: {"lora_adapters": ("tuned",)},
    matrix.FINE_TUNING: {"fine_tuning": True, "adapter_dir": "jobs"},
    matrix.SHARED_PASSES: {"fine_tuning": True, "adapter_dir": "jobs", "training_shares_passes": True},
    matrix.PREFIX_CACHING: {"prefix_caching": True},
    matrix.HOST_TIER: {"prefix_caching": True, "kv_offload_size": 2**23},
    matrix.MANUAL_BUCKETS: {"decode_buckets": ("3",), "prefill_buckets": ("24",), "minimal_buckets": True},
    matrix.FLOAT16: {"dtype": "float16"},
    matrix.INT8_WEIGHTS: {"quantize": "int8"},
    matrix.FP8_WEIGHTS: {"quantize": "fp8"},
    matrix.QUANT_CONFIG: {"quant_config": "quant.json"},
    matrix.INT4_WEIGHTS: {"quantize": "int4"},
    matrix.INT8_KV_CACHE: {"kv_cache_dtype": "int8"},
    matrix.FP8_KV_CACHE: {"kv_cache_dtype": "fp8_e4m3fn"},
    matrix.IMAGES: {},
    matrix.FALLBACK_RUNNER: {},
    matrix.RECURRENT_LAYERS: {},
    matrix.EAGER: {"execution": "eager"},
    matrix.COMPILE: {"execution": "compile"},
    matrix.GRAPHS: {"execution": "graphs"},
    matrix.GAUDI: {"device": "hpu"},
    matrix.CPU: {"device": "cpu"},
    matrix.CUDA: {"device": "cuda"},
    matrix.XLA: {"device": "xla"},
}


class _Model(NamedTuple):
    vision: bool
    uses_fallback: bool
    states: bool
    runner_reason: str = ""


def settings_of(features):
    """Returns the settings that turn on these features and no others, or None if two need the same flag."""
    if matrix.RECURRENT_LAYERS in features and {matrix.IMAGES, matrix.FALLBACK_RUNNER} & {*features}:
        return None  # the model decides these, and the tests have none with both
    settings = {}
    for feature in features:
        for name, value in SETTINGS[feature].items():
            if settings.setdefault(name, value) != value:
                return None
    return {"prefix_caching": False} | settings


def launch_of(features):
    config = Config.from_settings(model_id="any", **settings_of(features))
    model = _Model(
        matrix.IMAGES in features, matrix.FALLBACK_RUNNER in features, matrix.RECURRENT_LAYERS in features
    )
    return Launch(config, config.platform.device, model)


def conflicts_of(features):
    launch = launch_of(features)
    return [conflict for conflict in CONFLICTS if conflict.applies(launch)]


def is_allowed(features):
    return settings_of(features) is not None and not conflicts_of(features)


def features_on(features):
    """Adds the features that these imply, as fine-tuning implies LoRA adapters."""
    launch = launch_of(features)
    return tuple(feature for feature in FEATURES if feature.is_on(launch))


def rank_count(features):
    return ParallelLayout.of(launch_of(features).config).size


def on_cpu_by_default(features):
    return features if set(features) & set(DEVICES) else (*features, matrix.CPU)


def allowed_pairs(features):
    pairs = itertools.combinations((each for each in FEATURES if each in features), 2)
    return [pair for pair in pairs if is_allowed(on_cpu_by_default(pair))]


def covering_array(tiers, can_share_an_engine):
    """Returns a few sets of features which between them contain every allowed pair of each tier.

    A tier's pairs are covered with that tier's features alone. Each set starts from a pair that is not yet
    covered, and greedily takes the feature that covers the most others.
    """

    def pairs_in(features):
        return set(itertools.combinations(features_on(features), 2))

    rows, covered = [], set()
    for tier in tiers:
        for pair in allowed_pairs(tier):
            if pair in covered:
                continue
            row = on_cpu_by_default(pair)
            while True:
                larger = [(*row, each) for each in tier if is_allowed((*row, each))]
                best = max(
                    [row, *filter(can_share_an_engine, larger)], key=lambda row: len(pairs_in(row) - covered)
                )
                if best == row:
                    break
                row = best
            rows.append(features_on(row))
            covered |= pairs_in(row)
    return rows


def page():
    """Returns docs/compatibility.md with its tables brought up to date."""
    features = [feature for feature in FEATURES if feature not in DEVICES]
    by_device = [
        [
            _title(feature),
            ", ".join(f"`{flag}`" for flag in feature.flags) or "The model decides",
            *("yes" if is_allowed((feature, device)) else "**no**" for device in DEVICES),
        ]
        for feature in features
    ]
    by_feature = [
        [f"{number}. {_title(feature)}", *(_cell(feature, other) for other in features)]
        for number, feature in enumerate(features, 1)
    ]
    reasons = {}
    for first, second, reason, _, only_on in CONFLICTS:
        firsts, seconds = reasons.setdefault(reason, ({}, {}))
        firsts[first.name] = seconds[second.name + (f" (on {only_on.name})" if only_on else "")] = None
    by_reason = [
        [_capitalized(", ".join(firsts)), _capitalized(", ".join(seconds)), f"{_capitalized(reason)}."]
        for reason, (firsts, seconds) in reasons.items()
    ]
    sections = [
        "## Features on each device",
        _table(["Feature", "Turned on by", *map(_title, DEVICES)], by_device),
        "## Features in pairs",
        "The columns are numbered like the rows. ✓ means that the pair is accepted on each device with both\n"
        "features, and ✗ that it is refused. ◐ means that one device refuses it, and = that the two are\n"
        "values of the same flag, or kinds of model that are not tested here.",
        _table(["Feature", *map(str, range(1, len(features) + 1))], by_feature),
        "## Why a pair is refused",
        _table(["Feature", "Refused with", "Reason"], by_reason),
    ]
    introduction, _ = PAGE.read_text(encoding="utf-8").split(_TABLES_START)
    return f"{introduction}{_TABLES_START}\n" + "\n\n".join(sections) + "\n"


def _cell(feature, other):
    if feature is other:
        return ""
    if settings_of((feature, other)) is None:
        return "="
    if not any(is_allowed((feature, other, device)) for device in DEVICES):
        return "✗"
    on_devices = [each for device in DEVICES for each in conflicts_of((feature, other, device))]
    return "◐" if any(conflict.only_on for conflict in on_devices) else "✓"


def _title(feature):
    return _capitalized(feature.name.removeprefix("the ").removeprefix("a "))


def _capitalized(text):
    return text[0].upper() + text[1:]


def _table(header, rows):
    lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
