"""Checks each patch against the installed transformers.

The rebase tool runs this module in a scratch environment, where it writes its result to the given file.
"""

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
    """The verdict on one patch."""

    patch: str
    verdict: Verdict
    detail: str
    passes: bool = True
    fingerprints: dict[str, str] = {}  # by target
    changed: dict[str, str] = {}  # each changed target's source; empty if the target is gone


class Audit(msgspec.Struct, frozen=True):
    """The verdicts on all patches, for one release of transformers."""

    release: str
    findings: list[Finding]


def audit() -> Audit:
    return Audit(installed_release(), [_audit_patch(name, patch) for name, patch in read_series().items()])


def _audit_patch(name: str, patch: Patch) -> Finding:
    if not patch.covers(installed_release()):
        return Finding(patch=name, verdict="not covered", detail=f"it is for {patch.releases}")
    sources = {str(target): source_of(target) or "" for target in patch.targets}
    changed = {str(target): sources[str(target)] for target in patch.targets if not is_recorded(target)}
    if gone := [target for target, source in sources.items() if not source]:
        detail = f"there is no {', '.join(gone)}: retarget the patch, or bound its `releases`"
        return Finding(patch=name, verdict="gone", detail=detail, passes=False, changed=changed)
    outcome = probe(patch)
    if not outcome.is_needed:
        detail = f"it can be removed now that {patch.remove_when}: set an upper bound in `releases`"
        return Finding(patch=name, verdict="obsolete", detail=detail, changed=changed)
    return Finding(
        patch=name,
        # A probe can also fail because of a change in code that is not a target.
        verdict="drifted" if changed or outcome.failure else "clean",
        detail=f"probe: {outcome}",
        passes=outcome.failure is None,
        fingerprints={target: fingerprint(source) or "" for target, source in sources.items()},
        changed=changed,
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(audit()))
