"""Finds the Hub cache that has a model. tgi-gaudi keeps models in /data, and TGI keeps them in /data/hub."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from tgi_server.config.config import Config
from tgi_server.model.files.weight_files import WEIGHT_SUFFIXES


class HubCache(NamedTuple):
    """One model's entry in a Hub cache."""

    folder: Path
    model: Path  # the model's folder within `folder`
    is_read_only: bool  # the model is there but cannot be updated from the Hub

    def snapshot(self, revision: str) -> Path:
        """Returns the folder of a branch, a tag or a commit, which may not exist."""
        return _snapshot(self.model, revision)

    def earlier_snapshot(self, revision: str) -> Path | None:
        """Returns the newest snapshot with weights that no ref names, where the branch may have been."""
        refs = self.model / "refs"
        if not os.path.isfile(refs / revision):
            return None
        named = {self.snapshot(str(ref.relative_to(refs))) for ref in refs.rglob("*") if ref.is_file()}
        unnamed = set(self.model.glob("snapshots/*")) - named
        return max(filter(weight_bytes, unnamed), key=lambda path: path.stat().st_mtime, default=None)

    def set_ref(self, revision: str, commit: str) -> None:
        """Records the commit that an offline start will use for a branch or a tag."""
        if self.snapshot(revision).name != commit:
            ref = self.model / "refs" / revision
            with contextlib.suppress(OSError):  # this start can use the files without the ref
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)


def find_hub_cache(config: Config) -> HubCache:
    """Returns the configured cache, unless the one in the other layout holds more of the model."""
    configured = Path(config.model.huggingface_hub_cache or constants.HF_HUB_CACHE).expanduser()
    other_layout = configured.parent if configured.name == "hub" else configured / "hub"
    name = "models--" + config.model.model_id.replace("/", "--")
    folder = max(
        configured,
        other_layout,
        key=lambda cache: _cache_score(cache / name, config.model.revision or "main"),
    )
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


def _cache_score(model: Path, revision: str) -> tuple[int, int, bool]:
    """Ranks a cache by this revision's weights, then by any revision's, then by having the snapshot.

    Weights come first because `plan` leaves a snapshot without any. Another revision's weights count because
    they may be the same blobs.
    """
    try:
        snapshot = _snapshot(model, revision)
        max_bytes = max(map(weight_bytes, model.glob("snapshots/*")), default=0)
        return weight_bytes(snapshot), max_bytes, snapshot.is_dir()
    except (OSError, ValueError):
        return 0, 0, False
