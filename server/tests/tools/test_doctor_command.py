"""The real command, on the CPU and on the double of a card."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gaudi
from references import GPT2
from tgi_server.config.config import Config
from tgi_server.tools.doctor.isolation import CheckAborted, run_isolated

pytestmark = pytest.mark.servers

LIMITS = (
    *("--block-size", "16", "--max-total-tokens", "33", "--max-batch-total-tokens", "64"),
    *("--max-batch-prefill-tokens", "16", "--max-batch-size", "2", "--batch-bucket-size", "2"),
    *("--prefill-batch-bucket-size", "2"),
)
MODEL_CHECKS = {"model", "requests", "compilations", "memory", "tokens alone", "tokens batched"}
release = pytest.mark.release


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from small_models import save_model

    return ("--model-id", save_model(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1), *LIMITS)


class Doctor:
    def __init__(self, folder, *flags, card=None, **variables):
        command = [Path(sys.executable).with_name("text-generation-server"), "doctor", *flags]
        if card is not None:
            variables |= gaudi.environment(**card) | {"COMPILE_CACHE": str(folder)}
        self.result = subprocess.run(
            command, env=os.environ | variables, cwd=folder, capture_output=True, text=True, timeout=600
        )
        self.path = folder / "tgi-doctor.json"
        if "--report" not in flags:
            assert self.path.exists(), self.result.stderr
            self.report = json.loads(self.path.read_text())
            self.checks = {check["check"]: check for check in self.report["checks"]}
            assert self.result.returncode == bool(self.named("fail")) != self.report["passed"]

    def named(self, verdict):
        return {name for name, check in self.checks.items() if check["verdict"] == verdict}


@release
def test_it_passes_on_the_cpu(tmp_path):
    doctor = Doctor(tmp_path, "--model-id", GPT2, "--device", "cpu", *LIMITS)
    assert doctor.named("fail") <= {"memory"}  # which depends on the machine
    assert MODEL_CHECKS | {"compiler"} <= set(doctor.checks)
    assert doctor.checks["tokens alone"]["detail"] == "64 of 64 are transformers' choice"
    assert "CPU fallbacks" not in doctor.checks


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--num-shard 2", "on 2 ranks"),
        pytest.param(
            "--pipeline-parallel-size 2 --data-parallel-size 2", "first of 2 replicas", marks=release
        ),
    ],
)
def test_it_passes_on_several_ranks(tmp_path, flags, ranks):
    from small_models import save_model

    model = save_model(tmp_path / "model")
    doctor = Doctor(tmp_path, "--model-id", model, "--dtype", "float32", *LIMITS, *flags.split())
    assert doctor.named("fail") <= {"memory"}  # which depends on the machine
    assert set(doctor.checks) >= MODEL_CHECKS
    assert doctor.checks["tokens far"]["detail"].startswith("skipped, as no request")
    assert set(doctor.report["step_times"]) == {"prefill", "decode_alone", "decode_batched"}
    assert {each["estimated_seconds"] for each in doctor.report["step_times"].values()} == {None}
    assert ranks in doctor.checks["model"]["detail"]
    assert doctor.checks["tokens alone"]["detail"] == "64 of 64 are transformers' choice"


@release
@pytest.mark.parametrize(
    "flags",
    [
        "--execution graphs --dtype float32 --warmup off",
        "--execution compile --dtype float32",
        "--execution graphs --quantize fp8 --kv-cache-dtype fp8_e4m3fn",
    ],
)
def test_it_passes_on_the_card(tmp_path, tiny, flags):
    doctor = Doctor(tmp_path, *tiny, *flags.split(), card={})
    assert not doctor.named("fail"), doctor.result.stdout
    assert MODEL_CHECKS | {"driver", "device", "CPU fallbacks"} <= doctor.named("pass")
    assert doctor.report["format_version"] == 1
    assert (doctor.report["plan"]["device"], doctor.report["plan"]["execution"]) == ("hpu", flags.split()[1])
    assert set(doctor.report["tokens_per_second"]) == {"prefill", "decode_alone", "decode_batched"}


@release
def test_it_compares_far_tokens_and_step_times_on_the_card(tmp_path):
    from small_models import save_model

    model = save_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=8400)
    flags = "--execution", "eager", "--dtype", "float32", "--max-batch-size", "2", "--minimal-buckets"
    doctor = Doctor(tmp_path, "--model-id", model, *flags, card={})
    assert doctor.checks["tokens far"]["detail"] == "16 of 16 are transformers' choice"
    times = doctor.report["step_times"]
    assert set(times) == {"prefill", "decode_alone", "decode_batched", "prefill_far", "decode_far"}
    assert all(each["measured_seconds"] > 0 < each["estimated_seconds"] for each in times.values())
    assert doctor.checks["step times"]["detail"].count("times the estimate") == len(times)


@release
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("recompilation", "compilations"),
        ("cpu_fallback", "CPU fallbacks"),
        ("wrong_token", "tokens batched"),
    ],
)
def test_a_planted_fault_fails_its_own_check_alone(tmp_path, tiny, fault, check):
    doctor = Doctor(tmp_path, *tiny, "--execution", "eager", card={"faults": [fault]})
    assert doctor.named("fail") == {check}, doctor.result.stdout
    assert MODEL_CHECKS - {check} <= doctor.named("pass")
    assert doctor.checks[check]["fix"]
    assert f"Failed: {check}." in doctor.result.stdout


def test_an_unfit_driver_is_fatal_and_reported(tmp_path):
    doctor = Doctor(tmp_path, "--device", "hpu", card={"driver": "1.15.1-abc"})
    assert doctor.named("fail") == {"driver", "device"}
    assert "install the driver and firmware of release 1.24" in doctor.checks["device"]["detail"]


@release
def test_a_card_that_will_not_open_still_gives_a_report(tmp_path):
    card = {"init_error": "busy with sesame-open", "driver": "1.17.0-abc"}
    doctor = Doctor(tmp_path, card=card, HF_TOKEN="sesame-open")
    assert doctor.named("fail") == {"device"}
    assert "driver" in doctor.named("warn")
    assert "Continuing although driver 1.17.0-abc" in doctor.result.stderr
    assert "busy with [hidden]" in doctor.checks["device"]["detail"]
    assert "sesame" not in doctor.path.read_text() + doctor.result.stdout


@release
def test_a_move_to_the_cpu_is_a_failure_where_gaudi_is_installed(tmp_path):
    doctor = Doctor(tmp_path, card={"count": 0})
    assert doctor.named("fail") == {"device"}
    assert "--runtime=habana" in doctor.checks["device"]["detail"]


@release
def test_a_missing_compiler_is_a_warning(tmp_path):
    doctor = Doctor(tmp_path, "--device", "cpu", CXX="no-such-compiler")
    assert not doctor.named("fail")
    assert "compiler" in doctor.named("warn")


@release
def test_missing_weights_fail_the_model(tmp_path, tiny):
    for path in Path(tiny[1]).glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    doctor = Doctor(tmp_path, "--model-id", str(tmp_path), *LIMITS, "--device", "cpu")
    assert doctor.named("fail") == {"model"}
    assert "model.safetensors" in doctor.checks["model"]["detail"]


def test_a_report_that_cannot_be_written_is_refused_first(tmp_path):
    result = Doctor(tmp_path, "--report", "missing/report.json").result
    assert (result.returncode, result.stdout) == (2, "")
    assert "--report missing/report.json cannot be written" in result.stderr


def yield_and_die(config, number):
    yield "first"
    signal.raise_signal(number)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "memory"), (signal.SIGTERM, "Terminated")])
def test_a_crash_keeps_what_came_before_it(number, cause):
    items = run_isolated(yield_and_die, Config.from_settings(model_id="m"), number)
    assert next(items) == "first"
    with pytest.raises(CheckAborted, match=cause):
        next(items)


@release
@pytest.mark.parametrize("kind", ["quantized", "vision", "fallback"])
def test_it_passes_on_the_other_kinds_of_model(tmp_path, kind):
    from families import BY_NAME, VISION_FAMILIES
    from quantized_models import quantize
    from small_models import save_family
    from vision_models import save_vision_model

    folder = {
        "quantized": lambda: quantize(tmp_path, "awq")[0],
        "vision": lambda: save_vision_model(tmp_path / "model", VISION_FAMILIES[0]),
        "fallback": lambda: save_family(tmp_path / "model", BY_NAME["Falcon RW"]),
    }[kind]()
    assert Doctor(tmp_path, "--model-id", folder, *LIMITS).named("pass") >= MODEL_CHECKS - {"memory"}
