"""The files that a folder or a Hub id stands for. A Hub repository is held at one commit."""

import glob
import logging
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import model_folder
from tgi_server.model.files.download_progress import without_progress_bars
from tgi_server.model.files.hub_cache import find_hub_cache, weight_bytes
from tgi_server.protocol.errors import StartupError, is_full_disk

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 60
_NOT_CACHED = (
    "it is not a folder, it is not in the cache, and the Hub did not supply it. "
    "Check --model-id and HF_HUB_OFFLINE."
)


class Snapshot(Protocol):
    folder: Path
    commit: str | None
    names: frozenset[str]  # of the files that are in the folder or can be fetched, relative to it
    is_from_cache: bool  # the Hub was not asked, and may have more files

    def fetch(self, names: Iterable[str]) -> None:
        """Brings files into the folder."""

    def mark_complete(self) -> None:
        """Says that the folder has all that a start needs, so that an offline start may take it."""


def open_snapshot(
    config: Config, patterns: Iterable[str], *, flag: str = "", needs_weights: bool = True
) -> Snapshot:
    """Opens the configured model, with the files that match the patterns fetched. `flag` is for messages."""
    folder = Path(config.model.model_id).expanduser()
    if os.path.isdir(folder):
        return LocalFolder(model_folder(folder))
    with without_progress_bars():
        return HubSnapshot(config, list(patterns), flag, needs_weights)


def names_in(folder: Path) -> frozenset[str]:
    """Of the files in a folder and in its direct subfolders."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return frozenset(path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path))


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """As in a shell, `*` does not match a slash."""
    patterns = list(patterns)
    return sorted(
        name
        for name in names
        if any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in patterns)
    )


class LocalFolder:
    commit: str | None = None
    is_from_cache = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names = names_in(folder)

    def fetch(self, names: Iterable[str]) -> None:
        pass

    def mark_complete(self) -> None:
        pass


class HubSnapshot:
    """The Hub's current commit, or the cached one if the Hub cannot be asked."""

    folder: Path
    commit: str | None
    names: frozenset[str]

    def __init__(self, config: Config, patterns: list[str], flag: str, needs_weights: bool) -> None:
        self._repository = config.model.model_id
        self._revision = config.model.revision or "main"
        self._flag = flag
        self._needs_weights = needs_weights
        self._cache = find_hub_cache(config)
        self.is_from_cache = False
        if constants.HF_HUB_OFFLINE or self._cache.is_frozen:
            self._open_cached(_NOT_CACHED)
        else:
            self._open_online(patterns)

    def fetch(self, names: Iterable[str]) -> None:
        try:
            self._download(names)
        except Exception as error:
            raise self._failure(self._explain(error)) from None

    def mark_complete(self) -> None:
        if not self.is_from_cache:
            self._cache.set_ref(self._revision, self.folder.name)

    def _open_online(self, patterns: list[str]) -> None:
        try:
            info = huggingface_hub.HfApi().model_info(
                self._repository, revision=self._revision, timeout=_LISTING_SECONDS
            )
        except hub_errors.RevisionNotFoundError as error:
            raise self._failure(self._explain(error)) from None
        except Exception as error:
            return self._open_cached(self._explain(error, is_listing=True))
        self._hold(self._cache.snapshot(str(info.sha)))
        self.names |= {sibling.rfilename for sibling in info.siblings or ()}
        has_cached_weights = weight_bytes(self._cache.snapshot(self._revision)) > 0
        try:
            self._download(matching(self.names, patterns))
        except Exception as error:
            # Anyone can list a gated model, and one that is cached needs no token.
            if isinstance(error, hub_errors.GatedRepoError) and has_cached_weights:
                return self._open_cached(self._explain(error))
            raise self._failure(self._explain(error)) from None
        # Until this commit has its weights, offline starts must go on finding those of the older one.
        if not has_cached_weights:
            self.mark_complete()
        return None

    def _open_cached(self, cause_if_absent: str) -> None:
        """Takes what the cache has, which need not be all of the repository: transformers fetches less."""
        self.is_from_cache = True
        folder = self._cache.snapshot(self._revision)
        # Reading a config or a tokenizer moves the branch to a commit whose weights were never fetched.
        lacks_weights = self._needs_weights and not weight_bytes(folder)
        if lacks_weights and (earlier := self._cache.earlier_snapshot(self._revision)):
            logger.warning(
                "The cache has no weights for commit %s of %s, so commit %s is used.",
                folder.name,
                self._repository,
                earlier.name,
            )
            folder = earlier
        if not os.path.isdir(folder):
            raise self._failure(cause_if_absent)
        self._hold(folder)

    def _hold(self, folder: Path) -> None:
        self.folder, self.commit, self.names = folder, folder.name, names_in(folder)

    def _download(self, names: Iterable[str]) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and not self.is_from_cache:
            huggingface_hub.snapshot_download(
                self._repository,
                revision=self.commit,
                cache_dir=self._cache.folder,
                allow_patterns=list(map(glob.escape, missing)),
            )

    def _failure(self, cause: str) -> StartupError:
        if cause == _NOT_CACHED and self._revision != "main":
            cause += f" The revision asked for is {self._revision}."
        if self._flag:
            cause = cause.replace("--model-id", self._flag).replace("--revision", self._flag)
        return StartupError(f"Cannot get {self._repository}: {cause}")

    def _explain(self, error: Exception, *, is_listing: bool = False) -> str:
        if is_full_disk(error):
            return f"the disk of {self._cache.folder} is full. Free some space, or set HF_HOME."
        if isinstance(error, hub_errors.GatedRepoError):
            return "it is gated. Accept its terms on the Hub, and set HF_TOKEN."
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return "it has no such revision. Check --revision."
        if isinstance(error, (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError)):
            return "it is neither a folder nor a Hub model. Check --model-id; a private model needs HF_TOKEN."
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            return _NOT_CACHED
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"{_NOT_CACHED} The request for it failed: {cause}" if is_listing else cause
