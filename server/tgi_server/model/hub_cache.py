"""Which Hub cache has a model: tgi-gaudi keeps models in /data, and TGI in /data/hub."""

import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from tgi_protocol.config import Config


class HubCache(NamedTuple):
    folder: Path
    is_frozen: bool  # it has the model and cannot be written, so the Hub's updates could not be taken


def find_hub_cache(config: Config) -> HubCache:
    """The configured cache, unless its twin in the other layout holds more of the model."""
    configured = Path(config.huggingface_hub_cache or constants.HF_HUB_CACHE).expanduser()
    twin = configured.parent if configured.name == "hub" else configured / "hub"
    name = "models--" + config.model_id.replace("/", "--")
    folder = max(configured, twin, key=lambda cache: _holdings(cache / name, config.revision or "main"))
    return HubCache(folder, os.path.isdir(folder / name) and not os.access(folder / name, os.W_OK))


def _holdings(model: Path, revision: str) -> tuple[int, int, bool]:
    """Weights decide, as `plan` leaves a snapshot with none. Another revision's may be the same blobs."""
    try:
        ref = model / "refs" / revision
        snapshot = model / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
        most = max(map(_weight_bytes, model.glob("snapshots/*")), default=0)
        return _weight_bytes(snapshot), most, snapshot.is_dir()
    except (OSError, ValueError):
        return 0, 0, False


def _weight_bytes(snapshot: Path) -> int:
    weights = [*snapshot.glob("*.safetensors"), *snapshot.glob("pytorch_model*.bin")]
    return sum(path.stat().st_size for path in weights if path.is_file())
