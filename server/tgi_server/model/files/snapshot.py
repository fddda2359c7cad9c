"""Lists and downloads the files of a local folder or a Hub id. A Hub repository is pinned to one commit."""

import contextlib
import glob
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import model_folder
from tgi_server.model.files.hub_cache import find_hub_cache, weight_bytes
from tgi_server.protocol.errors import StartupError, is_full_disk
from tgi_server.utils.memory import format_bytes

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 60
_PROGRESS_SECONDS = 10.0
_NOT_CACHED = (
    "it is not a folder, it is not in the cache, and the Hub did not supply it. "
    "Check --model-id and HF_HUB_OFFLINE."
)


class Snapshot(Protocol):
    """One version of a model's files."""

    folder: Path
    commit: str | None
    names: frozenset[str]  # relative paths of the files that are in the folder or can be fetched
    is_from_cache: bool  # the files were listed from the cache, so the Hub may have more

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads files into the folder."""

    def mark_complete(self) -> None:
        """Records that the folder has all that a start needs, so that an offline start may use it."""


def open_snapshot(
    config: Config, patterns: Iterable[str], *, flag: str = "", needs_weights: bool = True
) -> Snapshot:
    """Opens the configured model id, and fetches the files that match `patterns`.

    `flag` is the flag that errors tell the operator to check, if it is not --model-id.
    """
    folder = Path(config.model.model_id).expanduser()
    if os.path.isdir(folder):
        return LocalFolder(model_folder(folder))
    with without_progress_bars():
        return HubSnapshot(config, list(patterns), flag, needs_weights)


def names_in(folder: Path) -> frozenset[str]:
    """Returns the relative paths of the files in a folder and in its direct subfolders."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return frozenset(path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path))


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Returns the names that match any pattern. As in a shell, `*` does not match a slash."""
    patterns = list(patterns)
    return sorted(
        name
        for name in names
        if any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in patterns)
    )


class LocalFolder:
    """A `Snapshot` of a local folder, which has nothing to fetch."""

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
    """A `Snapshot` of the Hub's current commit, or of the cached one if the Hub cannot be reached."""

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
        if constants.HF_HUB_OFFLINE or self._cache.is_read_only:
            self._open_cached(_NOT_CACHED)
        else:
            self._open_online(patterns)

    def fetch(self, names: Iterable[str]) -> None:
        try:
            self._download(names)
        except Exception as error:
            raise self._error(self._explain(error)) from None

    def mark_complete(self) -> None:
        if not self.is_from_cache:
            self._cache.set_ref(self._revision, self.folder.name)

    def _open_online(self, patterns: list[str]) -> None:
        try:
            info = huggingface_hub.HfApi().model_info(
                self._repository, revision=self._revision, timeout=_LISTING_SECONDS
            )
        except hub_errors.RevisionNotFoundError as error:
            raise self._error(self._explain(error)) from None
        except Exception as error:
            return self._open_cached(self._explain(error, is_listing=True))
        self._use_snapshot(self._cache.snapshot(str(info.sha)))
        self.names |= {sibling.rfilename for sibling in info.siblings or ()}
        has_cached_weights = weight_bytes(self._cache.snapshot(self._revision)) > 0
        try:
            self._download(matching(self.names, patterns))
        except Exception as error:
            # Anyone can list a gated model's files, but only a cached copy can be used without a token.
            if isinstance(error, hub_errors.GatedRepoError) and has_cached_weights:
                return self._open_cached(self._explain(error))
            raise self._error(self._explain(error)) from None
        # Until this commit has its weights, offline starts must keep finding those of the older commit.
        if not has_cached_weights:
            self.mark_complete()
        return None

    def _open_cached(self, cause_if_absent: str) -> None:
        """Uses the cached snapshot. It may lack files, because transformers fetches only what it needs."""
        self.is_from_cache = True
        folder = self._cache.snapshot(self._revision)
        # Another program may have read only the config or the tokenizer, which moves the branch to a commit
        # whose weights were never fetched.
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
            raise self._error(cause_if_absent)
        self._use_snapshot(folder)

    def _use_snapshot(self, folder: Path) -> None:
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

    def _error(self, cause: str) -> StartupError:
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


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextlib.contextmanager
def show_download_progress(paths: list[Path], cached_model: Path, *, bars: bool) -> Iterator[None]:
    """Shows the Hub client's progress bars on a terminal, and otherwise logs progress lines.

    The lines are measured from the cache on disk, because the client's callbacks differ between releases and
    transports.
    """
    if bars and sys.stderr.isatty() and not are_progress_bars_disabled():
        yield
        return
    started, finished = time.monotonic(), threading.Event()

    def report() -> None:
        complete = [path for path in paths if path.is_file()]
        size = format_bytes(sum(map(_file_size, [*complete, *cached_model.glob("blobs/*.incomplete")])))
        seconds = time.monotonic() - started
        logger.info("Downloaded %d of %d files, %s, in %.0f s.", len(complete), len(paths), size, seconds)

    def keep_reporting() -> None:
        while not finished.wait(_PROGRESS_SECONDS):
            report()

    thread = threading.Thread(target=keep_reporting, daemon=True)
    thread.start()
    try:
        with without_progress_bars():
            yield
    finally:
        finished.set()
        thread.join()
    if any(path.is_file() for path in paths):
        report()


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # it was renamed on completion
        return 0
