"""Compiles the C++ kernels for the host's processor and caches the library.

The kernels include no torch header, so a build takes seconds and not minutes.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tgi_server.config import environment

NO_COMPILER = "there is no C++ compiler (install g++, or name one in CXX)"

_SOURCES = Path(__file__).with_name("kernels")
_FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fopenmp", "-fPIC")
_BUILD_TIMEOUT_SECONDS = 300


class BuildError(Exception):
    """The kernels cannot be built. The message is a clause that gives the reason."""


def find_compiler() -> str | None:
    return shutil.which(environment.cxx_compiler() or "g++")


def start(cache: Path) -> "Future[Path]":
    """Starts `build` in a background thread."""
    executor = ThreadPoolExecutor(max_workers=1)
    future = executor.submit(build, cache)
    executor.shutdown(wait=False)
    return future


def build(cache: Path, target: str = "-march=native") -> Path:
    """Returns the path of the compiled library, and builds it first unless `cache` has an intact copy."""
    compiler = find_compiler()
    if compiler is None:
        raise BuildError(NO_COMPILER)
    # The predefined macros identify the compiler's version and every instruction set in use, so machines that
    # share a cache never load each other's code.
    key = hashlib.sha256(_run([compiler, target, "-dM", "-E", "-x", "c++", os.devnull]))
    key.update(" ".join(_FLAGS).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    library = cache / "kernels" / f"{key.hexdigest()[:24]}.so"
    checksum = library.with_suffix(".sha256")
    try:
        # Loading a truncated library can crash the process, so it is checked first.
        if not (library.is_file() and checksum.is_file() and checksum.read_bytes() == _digest(library)):
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                built = Path(scratch, library.name)
                compile_library([compiler, target], built)
                checksum.write_bytes(_digest(built))
                built.replace(library)
    except OSError as error:
        raise BuildError(f"the kernels cannot be written to {library.parent} ({error.strerror})") from None
    return library


def compile_library(compiler: Sequence[str], library: Path) -> None:
    """Compiles the sources side by side, into the library's folder, and links them."""
    objects = {path: str(library.with_name(f"{path.stem}.o")) for path in sorted(_SOURCES.glob("*.cpp"))}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, ([*compiler, *_FLAGS, "-c", str(path), "-o", objects[path]] for path in objects)))
    _run([*compiler, *_FLAGS, "-shared", *objects.values(), "-o", str(library)])


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _run(command: list[str]) -> bytes:
    try:
        result = subprocess.run(
            command, capture_output=True, timeout=_BUILD_TIMEOUT_SECONDS, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} does not run ({error})") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise BuildError(f"{command[0]} cannot build the kernels ({cause})")
    return result.stdout
