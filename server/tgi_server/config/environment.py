"""The only module that touches the process's environment."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

# The first that is set counts, as in TGI.
HUB_TOKEN_NAMES = ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# The launcher's private folder, which is removed however it ends. It sets this for its children.
SCRATCH_NAME = "TGI_HPU_SCRATCH"


def variables(keep_blank: Collection[str] = ()) -> dict[str, str]:
    """A blank value counts as unset, as `-e NAME=` and Helm templates mean it, except in `keep_blank`."""
    return {name: value.strip() for name, value in os.environ.items() if value.strip() or name in keep_blank}


def export(values: Mapping[str, str], *, override: bool = True) -> None:
    """For libraries that take settings only from the environment, as they are imported."""
    for name, value in values.items():
        if override or name not in os.environ:
            os.environ[name] = value


def prepare_hub_client() -> None:
    """Must come before the first request to the Hub."""
    given = variables()
    # Older clients stop if hf_transfer is asked for and missing, and newer ones have no use for it.
    switches = {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_ENABLE_HF_TRANSFER": False}
    export({name: str(int(value)) for name, value in switches.items()})
    if constants := sys.modules.get("huggingface_hub.constants"):  # it has read the environment already
        vars(constants).update(switches)
    if tokens := [given[name] for name in HUB_TOKEN_NAMES if name in given]:
        export({"HF_TOKEN": tokens[0]})


def default_cache_folder() -> Path:
    return Path(variables().get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tgi-hpu"


def cxx_compiler() -> str | None:
    return variables().get("CXX")
