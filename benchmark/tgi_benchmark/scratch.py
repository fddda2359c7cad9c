"""Throw-away environments that borrow this one's packages, to spare a second torch."""

import site
import subprocess
import venv
from pathlib import Path

from tgi_benchmark.errors import BenchmarkError, last_line


class Scratch:
    """What is installed in it hides the borrowed package of that name, and leaves that one untouched."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=True)
        self.scripts = folder / "bin"
        self.python = self.scripts / "python"
        [self.packages] = folder.glob("lib/*/site-packages")
        # Plain paths, so that an editable checkout over there is not brought along.
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")

    def install(self, *arguments: str | Path) -> None:
        command = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
        run = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if run.returncode:
            raise BenchmarkError(f"pip cannot install {arguments[-1]}: {last_line(run.stderr)}")

    def switch_to(self, requirement: str) -> None:
        """A borrowed package that this breaks is replaced too: transformers imports some if they exist."""
        known = self._misfits()
        self.install("--upgrade", requirement)
        if broken := self._misfits() - known:
            self.install(*sorted(broken), requirement)

    def install_ours(self, source: str | Path) -> None:
        """Even at the version that is borrowed, and then any dependency that it needs otherwise."""
        self.install("--no-deps", "--ignore-installed", "--", source)
        self.install("tgi-hpu")

    def _misfits(self) -> set[str]:
        report = subprocess.run([self.python, "-m", "pip", "check"], capture_output=True, text=True).stdout
        return {line.split()[0] for line in report.splitlines() if " has requirement " in line}
