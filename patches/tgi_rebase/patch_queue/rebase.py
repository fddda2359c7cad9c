"""Implements `make rebase TRANSFORMERS=X`."""

import difflib
import json
import os
import re
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from tgi_benchmark.scratch import ScratchEnvironment
from tgi_patches.fingerprint import Records, read_records, source_of
from tgi_patches.series import read_series
from tgi_rebase import RebaseError
from tgi_rebase.patch_queue.audit import Audit, Finding

ROOT = Path(__file__).parents[3]
RECORDS = ROOT / "patches" / "tgi_patches" / "records.json"

# Installs a release, and returns the folder that holds its `transformers` package.
Fetch = Callable[[str], Path]


def rebase_transformers(version: str, *, accept: bool) -> bool:
    """Audits the patches and runs the parity tests on a release. Returns whether both passed."""
    with tempfile.TemporaryDirectory(prefix="tgi-rebase-") as folder:
        print(f"Installing {requirement(version)} in a scratch environment.", flush=True)
        scratch = ScratchEnvironment(Path(folder, "environment"))
        scratch.install("--no-deps", "--editable", ROOT)
        scratch.switch_to(requirement(version))

        @cache
        def fetch(release: str) -> Path:
            scratch.install("--no-deps", "--target", Path(folder, release), f"transformers=={release}")
            return Path(folder, release)

        result = run_audit(scratch.python)
        print(*describe(result, fetch), sep="\n", flush=True)
        if not all(finding.passes for finding in result.findings):
            print("Fix the patches above, and run this again.")
            return False
        print("Running the parity tests.", flush=True)
        # The pytest plugins of a shadowed package are still listed, but cannot be loaded.
        options = (
            "--disable-plugin-autoload",
            "-q",
            "--tb=short",
            "--release",
            "-m",
            "sweep or parity and not release",
        )
        if subprocess.run([scratch.python, "-m", "pytest", *options], cwd=ROOT).returncode:
            return False
    records = refreshed(read_records(), result)
    if records == read_records():
        print(f"transformers {result.release} passes, and is on record.")
    elif accept:
        RECORDS.write_text(json.dumps(records, indent=1) + "\n")
        print(f"transformers {result.release} passes. Commit {RECORDS.relative_to(ROOT)}.")
    else:
        print(f"transformers {result.release} passes. Add ACCEPT=1 to put it on record.")
    return True


def requirement(version: str) -> str:
    """Converts the value of TRANSFORMERS to a pip requirement."""
    if version.lower() == "latest":
        return "transformers"
    if not (match := re.fullmatch(r"v?(\d+(\.\d+)?(\.\d+[\w.]*)?)", version)):
        raise RebaseError(
            f"TRANSFORMERS cannot be {version!r}: give a release, such as 4.57 or 5.1.0, or latest."
        )
    return f"transformers=={match[1]}" + ("" if match[3] else ".*")


def run_audit(python: Path, paths: tuple[Path, ...] = ()) -> Audit:
    """Runs the audit in another interpreter, with `paths` first on its import path."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (*paths, ROOT / "patches")))}
    with tempfile.NamedTemporaryFile() as output:
        if subprocess.run([python, "-m", f"{__package__}.audit", output.name], env=variables).returncode:
            raise RebaseError("The patches cannot be imported with this release: fix the error above.")
        return msgspec.json.decode(output.read(), type=Audit)


def describe(result: Audit, fetch: Fetch) -> Iterator[str]:
    yield f"transformers {result.release}"
    for finding in result.findings:
        yield f"  {finding.patch:16} {finding.verdict:12} {finding.detail}"
        for diff in _diffs(finding, result.release, fetch):
            yield textwrap.indent(diff, " " * 6)


def refreshed(records: Records, result: Audit) -> Records:
    """Returns the records with the audited release's fingerprints added or replaced."""
    fingerprints = {
        target: digest for finding in result.findings for target, digest in finding.fingerprints.items()
    }
    merged = records | {result.release: dict(sorted(fingerprints.items()))}
    return {release: merged[release] for release in sorted(merged, key=Version)}


def _diffs(finding: Finding, release: str, fetch: Fetch) -> Iterator[str]:
    """Yields a diff for each changed target, against the source of the nearest recorded release."""
    titles_by_diff: dict[str, list[str]] = {}
    for target in read_series()[finding.patch].targets:
        if str(target) not in finding.changed:
            continue
        if (base := _nearest_release(read_records(), str(target), release)) is None:
            yield f"{target} is not on record yet."
            continue
        old, new = source_of(target, fetch(base)) or "", finding.changed[str(target)]
        body = "\n".join(list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm=""))[2:])
        titles_by_diff.setdefault(body, []).append(f"{target}, since {base}:")
    # Families copy each other's code, so identical diffs are printed once.
    yield from ("\n".join([*titles, body]) for body, titles in titles_by_diff.items())


def _nearest_release(records: Mapping[str, Mapping[str, str]], target: str, release: str) -> str | None:
    """Returns the newest recorded release of a target up to `release`, or else the oldest one."""
    known = sorted((each for each in records if target in records[each]), key=Version)
    older = [each for each in known if Version(each) <= Version(release)]
    return older[-1] if older else next(iter(known), None)
