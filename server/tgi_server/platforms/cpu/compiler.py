"""Compiles decoder layers with torch.compile, for `--execution compile` on the CPU."""

import sysconfig
from pathlib import Path
from typing import Any

import torch

from tgi_server.platforms import dynamo
from tgi_server.platforms.cpu.native_build import NO_COMPILER, find_compiler
from tgi_server.platforms.interface import Function

_OPTIONS: dict[str, Any] = {
    # These asserts would repeat the guards' size checks on every call of every layer.
    "size_asserts": False,
    "alignment_asserts": False,
    # A layer has only a few small loops, so a pool of compiler processes costs more than it saves.
    "compile_threads": 1,
    "cpp.dynamic_threads": True,
}


def unavailable_reason() -> str | None:
    """Returns the reason why torch.compile cannot work on this host, or None if it can."""
    if find_compiler() is None:
        return NO_COMPILER
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's headers are missing (install python3-dev)"
    return None


def compile_layer(run_layer: Function) -> Function:
    """Compiles a layer with a dynamic token count.

    A static graph takes seconds to compile, and there are dozens of buckets.
    """
    dynamo.configure()
    return torch.compile(run_layer, fullgraph=True, dynamic=True, options=_OPTIONS)  # type: ignore[return-value]
