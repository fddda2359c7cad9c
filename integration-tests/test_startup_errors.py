"""Each start that cannot work says why in one line; and what can be mended is."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import GPT2, SCRIPTS, SMALL_LIMITS, free_port, launch, local_only, model_copy
from loopback_hub import loopback_hub

pytestmark = [pytest.mark.servers, local_only]

MODEL, TOKEN = "acme/small", "a-secret-of-the-hub"
ON_A_SMALL_DISK = 'mount -t tmpfs -o "size=$1" small "$2" && shift 2 && exec "$@"'


def error_of(*flags, env=None, before=()):
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    address = ("--hostname", "127.0.0.1", "--port", str(free_port()))
    command = [*before, "env", *variables, SCRIPTS / "text-generation-launcher", *address, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    [line] = [line for line in result.stderr.splitlines() if " ERROR " in line]
    assert TOKEN not in result.stderr
    return line


def small_disk(folder, size):
    """Mounted where only the command that follows can see it."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, "-", size, folder]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs to mount a small disk, with unshare")
    return command


def test_a_gated_model(tmp_path):
    with loopback_hub(MODEL, "a" * 40, {"config.json": b"{}"}) as hub:
        hub.is_gated = True
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path, "HF_TOKEN": TOKEN}
        assert "it is gated. Accept its terms" in error_of("--model-id", MODEL, env=variables)


@pytest.mark.release
def test_a_disk_that_fills_during_the_download(tmp_path):
    with loopback_hub(MODEL, "a" * 40, {"config.json": b"{}", "vocab.json": b" " * 2**21}) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path}
        line = error_of("--model-id", MODEL, env=variables, before=small_disk(tmp_path, "1m"))
    assert line.endswith(f"the disk of {tmp_path} is full. Free some space, or set HF_HOME.")


@pytest.mark.release
def test_a_disk_that_fills_during_compilation(tmp_path):
    flags = ("--model-id", GPT2, *SMALL_LIMITS, "--execution", "compile", "--compile-cache", tmp_path)
    # Enough is free at the start, and all of it goes once the compiler has begun.
    fill = '(until [ -d "$0"/inductor/locks ]; do sleep 0.1; done; cat /dev/zero >"$0"/all) 2>&- & exec "$@"'
    line = error_of(*flags, before=[*small_disk(tmp_path, "40m"), "sh", "-c", fill, tmp_path])
    assert "A disk is full" in line


@pytest.mark.release
def test_a_truncated_checkpoint(tmp_path):
    weights = Path(model_copy(GPT2, tmp_path), "model.safetensors")
    with weights.open("rb") as file:
        start = file.read(2**20)
    weights.unlink()
    weights.write_bytes(start)
    assert error_of("--model-id", tmp_path).endswith("delete it and fetch it again.")


@pytest.mark.release
@pytest.mark.parametrize(("pattern", "kept"), [("*.so", 0.01), ("*.so", 0.3), ("*", 0.5)])
def test_a_damaged_compile_cache_is_rebuilt(tmp_path, pattern, kept):
    flags = (*SMALL_LIMITS, "--execution", "compile", "--compile-cache", str(tmp_path), "--json-output")
    with launch(GPT2, *flags) as server:
        wanted = server.token_ids("Monday,", max_new_tokens=8)
    damaged = [path for path in tmp_path.rglob(pattern) if path.is_file()]
    assert any("inductor" in path.parts for path in damaged)
    for path in damaged:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with launch(GPT2, *flags) as server:
        assert server.token_ids("Monday,", max_new_tokens=8) == wanted
        messages = [json.loads(line)["fields"]["message"] for line in server.log().splitlines()]
    # torch finds damaged entries of its own index, and passes them over.
    assert pattern == "*" or any("may be damaged" in message for message in messages)
