"""The entry point of `make rebase`. It reads make's variables from the environment, to avoid quoting."""

import sys
from pathlib import Path

from tgi_benchmark.errors import BenchmarkError
from tgi_rebase import RebaseError
from tgi_server.config import environment


def rebase() -> bool:
    """Runs the rebase that the variables select, and returns whether it passed."""
    variables = environment.variables()
    release, checkout = variables.get("TRANSFORMERS"), variables.get("TGI")
    accept = variables.get("ACCEPT", "0").lower()
    if accept not in ("0", "1"):
        raise RebaseError(f"ACCEPT cannot be {accept!r}: give ACCEPT=1, or leave it out.")
    if release and not checkout:
        from tgi_rebase.patch_queue.rebase import rebase_transformers

        return rebase_transformers(release, accept=accept == "1")
    if checkout and not release:
        from tgi_rebase.tgi.report import rebase_tgi

        return rebase_tgi(Path(checkout).expanduser(), accept=accept == "1")
    raise RebaseError("Give either TRANSFORMERS=RELEASE or TGI=PATH, as in make rebase TRANSFORMERS=latest.")


if __name__ == "__main__":
    try:
        sys.exit(0 if rebase() else 1)
    except (RebaseError, BenchmarkError) as error:
        sys.exit(f"error: {error}")
