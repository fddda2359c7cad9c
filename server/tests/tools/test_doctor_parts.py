import pytest
import torch
import transformers
from msgspec.structs import replace
from packaging.requirements import Requirement

from sample_facts import FLAT, LLAMA_7B
from small_models import open_engine, random_prompt, save_model
from tgi_server.config.config import Config
from tgi_server.planner.limits import derive_limits
from tgi_server.platforms.finding import Finding
from tgi_server.protocol.messages import Status
from tgi_server.tools.doctor import host, reference, verdicts
from tgi_server.tools.doctor.reference import Comparison, compare_one, load_reference
from tgi_server.tools.doctor.report import make_report
from tgi_server.tools.doctor.workload import FAR_POSITION, Transcript, Workload


@pytest.mark.parametrize(
    ("gap", "margin", "verdict"), [(0, 0, "pass"), (1e-4, 0, "fail"), (0.3, 0.5, "pass"), (0.6, 0.5, "fail")]
)
def test_a_near_tie_passes_only_within_the_margin(gap, margin, verdict):
    comparisons = [Comparison(5, 7, 7, 0), Comparison(6, 8, 9, gap)]
    assert verdicts.judge_tokens("tokens", comparisons, margin).verdict == verdict


def test_no_tokens_are_not_the_right_tokens():
    assert verdicts.judge_tokens("tokens", [], 0.5).verdict == "fail"


def test_a_request_that_fails_is_a_failure():
    finding = verdicts.judge_requests(9, ["NaN"])
    assert (finding.verdict, finding.detail) == ("fail", "1 of 9 failed: NaN")


@pytest.mark.parametrize(("peak", "verdict"), [(500, "pass"), (1090, "pass"), (1110, "fail")])
def test_memory_fails_above_the_plan(peak, verdict):
    assert verdicts.judge_memory(peak, 1000).verdict == verdict


@pytest.mark.parametrize(("warm", "last", "verdict"), [(0, 0, "pass"), (2, 2, "warn"), (2, 3, "fail")])
def test_a_fallback_fails_only_after_warmup(warm, last, verdict):
    assert verdicts.judge_fallbacks(Status(cpu_fallbacks=warm), Status(cpu_fallbacks=last)).verdict == verdict


def test_versions_outside_the_declared_range_fail():
    finding = host.judge_versions(map(Requirement, ["torch<1", "rich", "no-such-package"]))
    assert (finding.verdict, finding.fix) == ("fail", "install torch<1 and no-such-package")


def test_a_folder_is_judged_without_being_made(tmp_path):
    (tmp_path / "file").touch()
    assert host.judge_folder("cache", tmp_path / "a" / "b", "", "").verdict == "pass"
    assert host.judge_folder("cache", tmp_path / "file" / "b", "", "").verdict == "warn"
    assert not (tmp_path / "a").exists()


def test_the_report_holds_no_secret():
    hub_token = "hf_" + "x" * 34
    variables = {
        "HF_TOKEN": "first-secret",
        "HABANA_LICENCE_KEY": "abc",
        "DATABASE": "unrelated",
        "MAX_BATCH_TOTAL_TOKENS": "1048576",
        "PT_HPU_LAZY_MODE": "1",
    }
    error = f"first-secret, {hub_token}, https://me:p@ss@hub.example/x and 1048576"
    report = make_report(
        Config.from_settings(model_id="m", max_total_tokens=9), variables, [Finding("a", "fail", error)], {}
    )
    assert report["checks"][0]["detail"] == "[hidden], [hidden], https://[hidden]@hub.example/x and 1048576"
    assert report["variables"] == {"HABANA_LICENCE_KEY": "[hidden]", "PT_HPU_LAZY_MODE": "1"}
    assert report["settings"] == {"model_id": "m", "max_total_tokens": 9}


def test_the_reference_is_the_same_with_its_weights_kept_narrow(tmp_path):
    folder = save_model(tmp_path / "wide", tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(tmp_path / "narrow")
    wide, narrow = (
        load_reference(str(tmp_path / "narrow"), False, keep_stored_dtype=keep) for keep in (False, True)
    )
    assert {weight.dtype for weight in wide.parameters()} == {torch.float32}
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    transcript = Transcript(random_prompt(20, 0), random_prompt(8, 1))
    gaps = [[each.gap for each in compare_one(model, transcript)] for model in (wide, narrow)]
    assert gaps[1] == pytest.approx(gaps[0], abs=1e-5)
    assert max(gaps[0]) > 1


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [40.0] * 8}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 9}),
        ("bloom", {}),
        ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 32, "rope_scaling": LONG_ROPE}),
    ],
)
def test_the_reference_is_the_same_in_chunks(tmp_path, monkeypatch, family, changes):
    model = load_reference(save_model(tmp_path, family, **changes), False, keep_stored_dtype=False)
    prompt, answer = transcript = Transcript(random_prompt(50, 0), random_prompt(8, 1))
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].detach()
    expected = (logits.amax(-1) - logits[range(len(answer)), answer]).tolist()
    monkeypatch.setattr(reference, "_CHUNK_TOKENS", 16)
    assert [each.gap for each in compare_one(model, transcript)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cores", "reason"),
    [
        ({"max_total_tokens": 4096}, 64, "no request of up to 4096 tokens reaches"),
        ({"max_total_tokens": 9000, "max_input_tokens": 1000}, 64, "raise --max-input-tokens"),
        ({"max_total_tokens": 9000}, 1, "minutes"),
        ({"max_total_tokens": 9000}, 64, None),
    ],
)
def test_the_far_check_says_why_it_is_skipped(monkeypatch, settings, cores, reason):
    monkeypatch.setattr(reference, "core_quota", lambda: cores)
    model = replace(LLAMA_7B, max_positions=None)
    limits = derive_limits(Config.from_settings(model_id="m", **settings), model, FLAT, 20_000)
    found = verdicts.reason_to_skip_far(model, limits)
    assert found is None if reason is None else reason in found


@pytest.mark.release
@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_the_far_check_finds_angles_that_are_wrong_only_there(tmp_path, monkeypatch, verdict):
    folder = save_model(tmp_path, num_hidden_layers=1, max_position_embeddings=9000)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    stock, end = rotary.forward, FAR_POSITION if verdict == "fail" else 9000

    def forward(self, hidden, position_ids):
        return tuple(each * (position_ids <= end)[..., None] for each in stock(self, hidden, position_ids))

    with monkeypatch.context() as patch:
        patch.setattr(rotary, "forward", forward)
        limits = {"max_total_tokens": 9000, "max_batch_total_tokens": 9000, "max_batch_prefill_tokens": 512}
        workload = Workload(open_engine(folder, dtype="float32", **limits), random_prompt(100, 0), 0)
        runs = workload.alone(), workload.far()
    model = load_reference(folder, False, keep_stored_dtype=False)
    near, far = ([each for one in run.transcripts for each in compare_one(model, one)] for run in runs)
    assert min(each.position for each in far) > FAR_POSITION
    assert [verdicts.judge_tokens("", each, 0).verdict for each in (near, far)] == ["pass", verdict]
