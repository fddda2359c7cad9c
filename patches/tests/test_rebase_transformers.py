"""Tests of the audit's verdicts, and of what startup does with a patch whose targets have changed.

The quick tests alter a patch. The release tests edit a copy of the installed transformers.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tgi_patches import probe, series
from tgi_patches.fingerprint import fingerprint, installed_release, read_records, source_of
from tgi_patches.patch import PatchContext, Target
from tgi_rebase import RebaseError
from tgi_rebase.patch_queue import audit
from tgi_rebase.patch_queue.rebase import ROOT, describe, refreshed, requirement, run_audit

STOCK = Path(transformers.__file__).parent
FALCON_EDIT = (
    "models/falcon/modeling_falcon.py",
    r"hidden_states \+ self\.bias",
    "self.bias + hidden_states",
)
EXPERTS = "listed_experts" if installed_release().startswith("4.") else "stacked_experts"

pytestmark = pytest.mark.skipif(installed_release() not in read_records(), reason="needs a release on record")


PATCH = series.read_series()["plain_linears"]
UNRECORDED = {"targets": (Target.of("falcon", "FalconMLP"),)}


def zero_the_weight(model, layer, context, edits):
    layer.weight.zero_()


@pytest.mark.parametrize(
    ("changes", "verdict", "passes"),
    [
        ({}, "clean", True),
        (UNRECORDED, "drifted", True),
        ({"apply": zero_the_weight}, "drifted", False),
        ({"is_needed": lambda model: False}, "obsolete", True),
        ({"targets": (Target.of("falcon", "Removed"),)}, "gone", False),
        ({"releases": "<1"}, "not covered", True),
    ],
)
def test_the_audit_gives_each_verdict(monkeypatch, changes, verdict, passes):
    monkeypatch.setattr(audit, "read_series", lambda: {"altered": PATCH._replace(**changes)})
    [finding] = audit.audit().findings
    assert finding.verdict == verdict
    assert finding.passes == passes


def test_a_changed_target_is_shown_as_a_diff_and_can_be_recorded():
    [target] = PATCH.targets
    finding = audit.Finding(
        patch="plain_linears",
        verdict="drifted",
        detail="",
        fingerprints={str(target): "new"},
        changed={str(target): source_of(target) + "    added = 1\n"},
    )
    result = audit.Audit("99.0", [finding])
    assert re.search(r"\n +\+ +added = 1$", "\n".join(describe(result, lambda release: STOCK.parent)))
    assert refreshed(read_records(), result) == read_records() | {"99.0": {str(target): "new"}}


def is_applied_at_startup(monkeypatch, **changes):
    monkeypatch.setattr(series, "read_series", lambda: {"altered": PATCH._replace(**UNRECORDED, **changes)})
    series._passes_probe.cache_clear()
    model = probe._build(PATCH.examples[0])
    series.apply_series(model, PatchContext(8))
    return not PATCH.is_needed(model)


def test_startup_applies_a_drifted_patch_only_if_its_probe_passes(monkeypatch, caplog):
    assert is_applied_at_startup(monkeypatch)
    assert "was probed: still needed, and equal to the original. It is applied." in caplog.text
    assert not is_applied_at_startup(monkeypatch, apply=zero_the_weight)
    assert re.search("was probed: it changes falcon's logits .* It is skipped", caplog.text)
    with pytest.raises(series.PatchError, match=r"it changes falcon's logits .*Install transformers"):
        is_applied_at_startup(monkeypatch, apply=zero_the_weight, is_optimization=False)


def modeling(family):
    return f"models/{family}/modeling_{family}.py"


def edited_copy(folder, *edits):
    shutil.copytree(STOCK, folder / "transformers", copy_function=os.symlink)
    for name, pattern, replacement in edits:
        path = folder / "transformers" / name
        text, count = re.subn(pattern, replacement, path.read_text())
        assert count, (name, pattern)
        path.unlink()
        path.write_text(text)
    return folder


def audit_of(folder):
    result = run_audit(Path(sys.executable), (folder,))
    return result, {finding.patch: finding for finding in result.findings}


@pytest.mark.skipif(EXPERTS != "stacked_experts", reason="needs transformers 5")
def test_a_renamed_flag_of_the_experts_layout_changes_a_fingerprint(tmp_path):
    path = tmp_path / "transformers/integrations/moe.py"
    path.parent.mkdir(parents=True)
    path.write_text((STOCK / "integrations/moe.py").read_text().replace("is_concatenated", "is_joined"))
    targets = series.read_series()[EXPERTS].targets
    recorded = read_records()[installed_release()]
    assert all(fingerprint(source_of(target)) == recorded[str(target)] for target in targets)
    assert any(fingerprint(source_of(target, tmp_path)) != recorded[str(target)] for target in targets)


@pytest.mark.release
def test_each_edit_gets_its_verdict(tmp_path):
    fused = "return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)"
    folder = edited_copy(
        tmp_path,
        (
            "modeling_rope_utils.py",
            r"torch\.max\(position_ids\) \+ 1",
            "(torch.max(\nposition_ids,  # why\n)+1)",
        ),
        FALCON_EDIT,
        *(
            (modeling(name), r"input_dtype = hidden_states\.dtype(?=\n.*float32)", fused)
            for name in ("llama", "qwen3")
        ),
        (
            modeling("gemma2"),
            r"self\._norm\(x\.float\(\)\)",
            "torch.rms_norm(x.float(), self.weight.shape, None, self.eps)",
        ),
        (modeling("qwen3_moe"), r"Qwen3Moe(SparseMoeBlock)", r"Renamed\1")
        if EXPERTS == "listed_experts"
        else ("integrations/moe.py", r"_default_apply_gate", "_renamed_gate"),
    )
    result, findings = audit_of(folder)
    verdicts = {
        name: (each.verdict, each.passes) for name, each in findings.items() if each.verdict != "not covered"
    }
    clean = {name for name, each in verdicts.items() if each == ("clean", True)}
    assert clean >= {"fixed_rope", "rope_tables", "fused_rope"}
    assert ("real_rope" in clean) == (EXPERTS == "stacked_experts")
    assert {name: each for name, each in verdicts.items() if name not in clean} == {
        "fused_rms_norm": ("obsolete", True),
        "plain_linears": ("drifted", True),
        EXPERTS: ("gone", False),
    }
    report = "\n".join(describe(result, lambda release: STOCK.parent))
    assert re.search(r"drifted +probe: still needed, and equal.*\n.*modeling_falcon.FalconLinear", report)
    assert re.search(
        r"\n +- +return hidden_states \+ self.bias\n +\+ +return self.bias \+ hidden_states", report
    )

    before, after = (
        records[installed_release()] for records in (read_records(), refreshed(read_records(), result))
    )
    assert [target for target in after if after[target] != before[target]] == ["modeling_falcon.FalconLinear"]


LAUNCH = """
import logging, transformers
from tgi_patches import probe, series
from tgi_patches.patch import Example, PatchContext
logging.basicConfig(level="INFO")
for family in "falcon", "mistral", "mixtral":
    print("Family", family, flush=True)
    series.apply_series(probe._build(Example(family)), PatchContext(8, probe._PLAIN_OPERATORS))
"""


@pytest.mark.release
def test_a_launch_probes_a_drifted_patch_and_never_applies_one_that_differs(tmp_path):
    folder = edited_copy(
        tmp_path,
        FALCON_EDIT,
        (modeling("mistral"), r"variance \+ self\.variance_epsilon", "variance + 2 * self.variance_epsilon"),
        (modeling("mixtral"), r"index_add_\(0, (\w+), ", r"index_add_(0, \1, 2 * ")
        if EXPERTS == "listed_experts"
        else (
            "integrations/moe.py",
            r"return self\.act_fn\(gate\) \* up",
            "return 2 * self.act_fn(gate) * up",
        ),
    )
    env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT / 'patches'}"}
    run = subprocess.run(
        [sys.executable, "-c", LAUNCH], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    _, falcon, mistral, mixtral = run.stdout.decode().split("Family ")[:4]
    assert "patch plain_linears was probed: still needed, and equal to the original. It is applied." in falcon
    assert "Patch plain_linears is applied" in falcon
    assert "Patch fused_rope is applied" in mistral
    assert "Patch fused_rms_norm is applied" not in mistral
    assert re.search(f"PatchError: .* patch {EXPERTS} was probed: it changes .*Install transformers", mixtral)


@pytest.mark.parametrize(
    ("wanted", "text"), [("4.57", "==4.57.*"), ("v5.1.0", "==5.1.0"), ("5", "==5.*"), ("Latest", "")]
)
def test_a_release_may_be_named_in_part(wanted, text):
    assert requirement(wanted) == f"transformers{text}"


def test_a_malformed_release_is_rejected():
    with pytest.raises(RebaseError, match="give a release"):
        requirement("5; --pre")
