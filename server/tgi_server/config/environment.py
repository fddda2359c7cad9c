"""The only module that touches the process's environment."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

# The first of these that is set gives the token, as in TGI.
HUB_TOKEN_NAMES = ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# The launcher sets this for its children. It names a private folder that is removed however the launch ends.
SCRATCH_NAME = "TGI_HPU_SCRATCH"


def variables(keep_blank: Collection[str] = ()) -> dict[str, str]:
    """Returns the environment variables, without the blank ones that are not in `keep_blank`.

    `docker run -e NAME=` and Helm templates give a blank value to mean unset.
    """
    return {name: value.strip() for name, value in os.environ.items() if value.strip() or name in keep_blank}


def export(values: Mapping[str, str], *, override: bool = True) -> None:
    """Sets variables, for libraries that read their settings only from the environment when imported."""
    for name, value in values.items():
        if override or name not in os.environ:
            os.environ[name] = value


@contextlib.contextmanager
def exported(values: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for the duration of the block, and then restores or removes them."""
    previous = {name: os.environ[name] for name in values if name in os.environ}
    export(values)
    try:
        yield
    finally:
        for name in values.keys() - previous.keys():
            os.environ.pop(name, None)
        export(previous)


def prepare_hub_client() -> None:
    """Configures huggingface_hub. It must be called before the first request to the Hub."""
    current = variables()
    # Older clients stop if hf_transfer is asked for and missing, and newer ones have no use for it.
    switches = {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_ENABLE_HF_TRANSFER": False}
    export({name: str(int(value)) for name, value in switches.items()})
    if constants := sys.modules.get("huggingface_hub.constants"):  # it has read the environment already
        vars(constants).update(switches)
    if tokens := [current[name] for name in HUB_TOKEN_NAMES if name in current]:
        export({"HF_TOKEN": tokens[0]})


def default_cache_folder() -> Path:
    return Path(variables().get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tgi-hpu"


def cxx_compiler() -> str | None:
    return variables().get("CXX")
