"""Each patch against the transformers that this Python imports. As a program, it writes that to a file."""

import sys
from pathlib import Path
from typing import Literal

import msgspec

from tgi_patches.fingerprint import fingerprint, installed_release, is_recorded, source_of
from tgi_patches.patch import Patch
from tgi_patches.probe import probe
from tgi_patches.series import read_series

Verdict = Literal["clean", "drifted", "obsolete", "gone", "not covered"]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    patch: str
    verdict: Verdict
    detail: str
    passes: bool = True
    fingerprints: dict[str, str] = {}  # by target
    changed: dict[str, str] = {}  # the source of each target that is not on record; empty if it is gone


class Audit(msgspec.Struct, frozen=True):
    release: str
    findings: list[Finding]


def audit() -> Audit:
    return Audit(installed_release(), [_examine(name, patch) for name, patch in read_series().items()])


def _examine(name: str, patch: Patch) -> Finding:
    if not patch.covers(installed_release()):
        return Finding(patch=name, verdict="not covered", detail=f"it is for {patch.releases}")
    sources = {str(target): source_of(target) or "" for target in patch.targets}
    changed = {str(target): sources[str(target)] for target in patch.targets if not is_recorded(target)}
    if gone := [target for target, source in sources.items() if not source]:
        detail = f"there is no {', '.join(gone)}: retarget the patch, or end its `releases`"
        return Finding(patch=name, verdict="gone", detail=detail, passes=False, changed=changed)
    outcome = probe(patch)
    if not outcome.is_needed:
        detail = f"it can go when {patch.can_go_when}, and that has come: end its `releases`"
        return Finding(patch=name, verdict="obsolete", detail=detail, changed=changed)
    return Finding(
        patch=name,
        # A probe can also fail through code that is no target.
        verdict="drifted" if changed or outcome.fault else "clean",
        detail=f"probe: {outcome}",
        passes=outcome.fault is None,
        fingerprints={target: fingerprint(source) or "" for target, source in sources.items()},
        changed=changed,
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(audit()))
