"""Which Hub cache has a model, and at which commit. tgi-gaudi keeps models in /data, and TGI in /data/hub."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from tgi_server.config.config import Config
from tgi_server.model.files.weight_files import WEIGHT_SUFFIXES


class HubCache(NamedTuple):
    folder: Path
    model: Path  # the model's own folder within it
    is_frozen: bool  # it has the model and cannot be written, so the Hub's updates could not be taken

    def snapshot(self, revision: str) -> Path:
        """Where the files of a branch, a tag or a commit are, if the cache has them."""
        return _snapshot(self.model, revision)

    def earlier_snapshot(self, revision: str) -> Path | None:
        """The newest snapshot with weights that a branch may have moved away from, as no ref names it."""
        refs = self.model / "refs"
        if not os.path.isfile(refs / revision):
            return None
        named = {self.snapshot(str(ref.relative_to(refs))) for ref in refs.rglob("*") if ref.is_file()}
        unnamed = set(self.model.glob("snapshots/*")) - named
        return max(filter(weight_bytes, unnamed), key=lambda path: path.stat().st_mtime, default=None)

    def set_ref(self, revision: str, commit: str) -> None:
        """Records which commit an offline start takes for a branch or a tag."""
        if self.snapshot(revision).name != commit:
            ref = self.model / "refs" / revision
            with contextlib.suppress(OSError):  # the files serve this start all the same
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)


def find_hub_cache(config: Config) -> HubCache:
    """The configured cache, unless its twin in the other layout holds more of the model."""
    configured = Path(config.model.huggingface_hub_cache or constants.HF_HUB_CACHE).expanduser()
    twin = configured.parent if configured.name == "hub" else configured / "hub"
    name = "models--" + config.model.model_id.replace("/", "--")
    folder = max(configured, twin, key=lambda cache: _holdings(cache / name, config.model.revision or "main"))
    model = folder / name
    return HubCache(folder, model, os.path.isdir(model) and not os.access(model, os.W_OK))


def weight_bytes(snapshot: Path) -> int:
    weights = (path for path in snapshot.glob("*") if path.suffix in WEIGHT_SUFFIXES)
    return sum(path.stat().st_size for path in weights if path.is_file())


def _snapshot(model: Path, revision: str) -> Path:
    try:
        commit = (model / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        commit = ""
    return model / "snapshots" / (commit or revision)


def _holdings(model: Path, revision: str) -> tuple[int, int, bool]:
    """Weights decide, as `plan` leaves a snapshot with none. Another revision's may be the same blobs."""
    try:
        snapshot = _snapshot(model, revision)
        most = max(map(weight_bytes, model.glob("snapshots/*")), default=0)
        return weight_bytes(snapshot), most, snapshot.is_dir()
    except (OSError, ValueError):
        return 0, 0, False
