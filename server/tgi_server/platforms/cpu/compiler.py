"""torch.compile on the CPU."""

import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

from tgi_server.platforms import dynamo
from tgi_server.platforms.cpu.native_build import NO_COMPILER, find_compiler
from tgi_server.platforms.interface import Function

_OPTIONS: dict[str, Any] = {
    # Checks of sizes that the guards have already made, on every call of every layer.
    "size_asserts": False,
    "alignment_asserts": False,
    # A layer has a handful of small loops: a pool of compiling processes costs more than it saves.
    "compile_threads": 1,
    "cpp.dynamic_threads": True,
}


def obstacle() -> str | None:
    """Why torch.compile cannot work here, if it cannot."""
    if find_compiler() is None:
        return NO_COMPILER
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's headers are missing (install python3-dev)"
    return None


def compile_layer(run_layer: Function) -> Function:
    """With the token count left symbolic: a static graph takes seconds, and there are dozens of shapes."""
    dynamo.configure()
    # Sizes that happen to be equal in the first shape must not be taken as always equal.
    shape_config.use_duck_shape = False
    return torch.compile(run_layer, fullgraph=True, dynamic=True, options=_OPTIONS)  # type: ignore[return-value]
