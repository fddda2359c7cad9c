"""The image's promises that need no build: the run lines of its predecessors, and its health check."""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from packaging.requirements import Requirement

import dockerfile
from harness import GPT2, free_port, local_only, run_command
from tgi_server.config.arguments import add_flags, read_settings
from tgi_server.platforms.hpu.spec import choose_mode


def pairs(text):
    return dict(pair.split("=") for pair in text.split())


FORK = pairs(
    "HABANA_VISIBLE_DEVICES=all OMPI_MCA_btl_vader_single_copy_mechanism=none HF_TOKEN=made-up "
    "ENABLE_HPU_GRAPH=true LIMIT_HPU_GRAPH=true USE_FLASH_ATTENTION=true FLASH_ATTENTION_RECOMPUTE=true"
)
TUNED = FORK | pairs(
    "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN=true MAX_TOTAL_TOKENS=2048 "
    "PREFILL_BATCH_BUCKET_SIZE=2 BATCH_BUCKET_SIZE=32 PAD_SEQUENCE_TO_MULTIPLE_OF=256"
)
TUNED_FLAGS = (
    "--max-input-length 1024 --max-total-tokens 2048 --max-batch-prefill-tokens 2048 "
    "--max-batch-total-tokens 65536 --max-waiting-tokens 7 --waiting-served-ratio 1.2 "
    "--max-concurrent-requests 64"
)
FP8 = pairs("QUANT_CONFIG=./quantization_config/maxabs_quant.json")
PROFILER = pairs(
    "PROF_WAITSTEP=10 PROF_WARMUPSTEP=10 PROF_STEP=1 PROF_PATH=/tmp/hpu_profile PROF_RANKS=0 "
    "PROF_RECORD_SHAPES=True"
)
# The variables and flags of the one-card text lines in tgi-gaudi's README and in TGI's Gaudi guide.
LINES = {
    "fork, first": (FORK, "--max-input-tokens 1024 --max-total-tokens 2048", "graphs"),
    "fork, bf16": (TUNED, TUNED_FLAGS, "graphs"),
    "fork, fp8": (TUNED | FP8, TUNED_FLAGS, "graphs"),
    "upstream, first": (pairs("HF_TOKEN=made-up"), "", "compile"),
    "upstream, profiling": (PROFILER, "", "compile"),
}


def read_in_image(variables, flags):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    arguments = parser.parse_args(["--model-id", "meta-llama/Llama-2-7b-hf", *flags.split()])
    return read_settings(arguments, dockerfile.variables("gaudi") | {"HOSTNAME": "3f9c0d1e2b4a"} | variables)


@pytest.mark.parametrize(("variables", "flags", "execution"), LINES.values(), ids=LINES)
def test_a_documented_line_needs_only_the_new_image_name(variables, flags, execution):
    config, _ = read_in_image(variables, flags)
    assert config.platform.device == "hpu"
    assert config.server.hostname == "0.0.0.0"
    assert config.server.port == 80
    assert config.platform.compile_cache.startswith("/data/")
    assert choose_mode(config).execution == execution


def test_the_images_own_variables_cause_no_note():
    assert read_in_image({}, "").notes == []


def test_a_line_for_eight_cards_asks_for_tensor_parallelism():
    assert read_in_image(FORK, "--sharded true --num-shard 8")[0].parallel.num_shard == 8


@local_only
def test_with_the_gaudi_images_variables_a_missing_card_is_fatal(tmp_path):
    if importlib.util.find_spec("habana_frameworks"):
        pytest.skip("this machine may have a card")
    inside = {
        name: value.replace("/data", str(tmp_path)) for name, value in dockerfile.variables("gaudi").items()
    }
    [entrypoint] = dockerfile.command("gaudi", "ENTRYPOINT")
    result = run_command(
        entrypoint, "--model-id", GPT2, env=inside | {"HOSTNAME": "127.0.0.1", "PORT": str(free_port())}
    )
    assert result.returncode == 2
    assert "No Gaudi card can be used" in result.stderr


def test_the_default_target_is_gaudi_and_ends_as_the_tested_one_does():
    stages = dockerfile.stages()
    assert list(stages) == ["cpu", "gaudi", "gaudi-optimum", "default"]
    assert stages.pop("default") == [("FROM", "gaudi AS default")]
    assert [keyword for keyword, _ in stages.pop("gaudi-optimum")] == ["FROM", "COPY", "RUN"]
    cpu, gaudi = (stage[stage.index(("WORKDIR", "/usr/src")) :] for stage in stages.values())
    assert cpu == gaudi
    assert dockerfile.command("gaudi", "CMD") == ["--json-output"]
    usual = pairs("HABANA_VISIBLE_DEVICES=all OMPI_MCA_btl_vader_single_copy_mechanism=none HF_HOME=/data")
    assert usual.items() <= dockerfile.variables("gaudi").items()


def test_the_build_context_has_every_package():
    project = (dockerfile.ROOT / "pyproject.toml").read_text()
    packages = re.findall(r'^    "(\w+/tgi_\w+)",$', project, flags=re.MULTILINE)
    kept = re.findall(
        r"^!(\w+/tgi_\w+)$", (dockerfile.ROOT / ".dockerignore").read_text(), flags=re.MULTILINE
    )
    assert sorted(kept) == sorted(packages) != []


@pytest.mark.parametrize("suffix", ["", "a0+git1a2b3c4", "+hpu_1.24.1.100.git1a2b3c4", "+cpu"])
def test_the_declared_range_admits_the_torch_of_intels_image(suffix):
    [version] = re.findall(r"ARG PYTORCH_VERSION=(\S+)", (dockerfile.ROOT / "Dockerfile").read_text())
    [torch] = [r for r in map(Requirement, importlib.metadata.requires("tgi-hpu")) if r.name == "torch"]
    assert version + suffix in torch.specifier


def check_health(port):
    _, *arguments = dockerfile.command("gaudi", "HEALTHCHECK")
    env = os.environ | {"PORT": str(port), "http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    return result.returncode, result.stderr


@pytest.mark.parametrize(("status", "exit_status"), [(200, 0), (503, 1)])
def test_the_health_check_follows_port_and_ignores_a_proxy(status, exit_status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert check_health(server.server_port)[0] == exit_status


def test_the_health_check_says_in_one_line_that_nothing_answers():
    status, message = check_health(free_port())
    assert status == 1
    assert message.count("\n") == 1
    assert message.startswith("No answer on port")
