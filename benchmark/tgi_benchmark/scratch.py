"""Temporary virtual environments that reuse this environment's packages, to avoid installing torch again."""

import site
import subprocess
import venv
from pathlib import Path

from tgi_benchmark.errors import BenchmarkError, last_line


class ScratchEnvironment:
    """A temporary environment. A package installed in it shadows the outer one, which is not modified."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=True)
        self.scripts = folder / "bin"
        self.python = self.scripts / "python"
        [self.packages] = folder.glob("lib/*/site-packages")
        # Listing plain paths skips their .pth files, so an editable checkout in the outer environment is not
        # seen.
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")

    def install(self, *arguments: str | Path) -> None:
        command = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
        run = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if run.returncode:
            raise BenchmarkError(f"pip cannot install {arguments[-1]}: {last_line(run.stderr)}")

    def switch_to(self, requirement: str) -> None:
        """Installs a requirement, and replaces any outer package that then has a version conflict.

        Those matter because transformers imports some packages whenever they are installed.
        """
        known = self._conflicts()
        self.install("--upgrade", requirement)
        if broken := self._conflicts() - known:
            self.install(*sorted(broken), requirement)

    def install_ours(self, source: str | Path) -> None:
        """Installs tgi-hpu from `source`, even if the outer environment has that version, and then its
        dependencies.
        """
        self.install("--no-deps", "--ignore-installed", "--", source)
        self.install("tgi-hpu")

    def _conflicts(self) -> set[str]:
        report = subprocess.run([self.python, "-m", "pip", "check"], capture_output=True, text=True).stdout
        return {line.split()[0] for line in report.splitlines() if " has requirement " in line}
