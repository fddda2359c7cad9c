"""Starting, planning and stopping."""

import json
import re
import socket

import httpx
import psutil
import pytest

from harness import (
    GPT2,
    SMALL_LIMITS,
    SMOLLM,
    assert_all_end,
    free_port,
    launch,
    local_only,
    model_copy,
    reference,
    run_command,
    run_in_process,
    start,
)

pytestmark = pytest.mark.servers

EAGER = (*SMALL_LIMITS, "--execution", "eager")


def launcher(*flags, **options):
    address = ("--hostname", "127.0.0.1", "--port", str(free_port()))
    return run_command("text-generation-launcher", *address, *flags, **options)


@pytest.fixture
def config_only(tmp_path):
    folder = model_copy(SMOLLM, tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    return folder


def test_plan_needs_no_weights_and_follows_tgi_gaudis_variables(config_only):
    variables = {"BATCH_BUCKET_SIZE": "8", "PAD_SEQUENCE_TO_MULTIPLE_OF": "128", "MAX_TOTAL_TOKENS": "1000"}
    limits = (
        "--max-batch-total-tokens",
        "5003",
        "--max-batch-prefill-tokens",
        "300",
        "--max-batch-size",
        "20",
    )
    result = run_in_process("plan", "--json", "--model-id", config_only, *limits, env=variables)
    plan = json.loads(result.stdout)
    assert [bucket["tokens"] for bucket in plan["prefill_buckets"]] == [128, 256, 300]
    assert [bucket["rows"] for bucket in plan["decode_buckets"]] == [8, 16, 20]
    assert plan["kv_cache_tokens"] == 4992
    assert plan["max_input_tokens"] == 999
    memory = plan["memory_bytes"]
    # 30 layers of keys and values, 3 heads of 64, in 16 bits.
    assert memory["kv_cache"] == 4992 * 30 * 2 * 3 * 64 * 2
    assert memory["weights"] + memory["kv_cache"] < memory["total"] <= memory["available"]


@pytest.mark.release
def test_a_plan_that_cannot_fit_is_refused_before_the_weights_with_values_that_do(config_only):
    flags = (
        "--model-id",
        config_only,
        "--device",
        "cpu",
        "--device-memory",
        "2GiB",
        "--max-batch-total-tokens",
        "1000000",
    )
    result = launcher(*flags)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    fitting = line.partition("It fits with: ")[2].split()
    assert fitting[0] == "--max-batch-total-tokens"
    table = run_in_process("plan", "--buckets", *flags, *fitting)
    assert table.returncode == 0
    assert "Decode buckets" in table.stdout


@local_only
def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = launcher("--model-id", GPT2, "--port", str(taken.getsockname()[1]))
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.endswith("(address already in use): choose another --port.") is True


def test_a_missing_model_is_one_line():
    result = launcher("--model-id", "./no/such/folder", "--json-output")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "Check --model-id" in json.loads(line)["fields"]["message"]


@pytest.mark.release
def test_offline_it_chats_and_is_ready_before_the_finer_buckets_are_warm(smollm):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    few_buckets = "--max-batch-size", "4", "--max-batch-prefill-tokens", "64"
    with launch(SMOLLM, *EAGER, *few_buckets, env={"HF_HUB_OFFLINE": "1"}) as offline:
        replies = [server.http.post("/v1/chat/completions", json=chat).json() for server in (smollm, offline)]
        offline.wait_until(lambda: "Warmup is complete" in offline.log())
        before, after = offline.log().split("Connected")
    assert replies[0]["choices"] == replies[1]["choices"]
    # The shared server may have the template's prefix cached, and the new one cannot.
    assert replies[1]["usage"] == replies[0]["usage"] | {"prompt_tokens_details": {"cached_tokens": 0}}
    assert "Warmup 1/" in before
    assert "Warmup is complete" in after
    assert not re.search(r"Warmup \d", after)


@pytest.mark.release
def test_without_a_compiler_it_says_so_and_carries_on(tmp_path):
    with launch(
        GPT2, *SMALL_LIMITS, "--compile-cache", str(tmp_path), env={"CXX": "no-such-compiler"}
    ) as server:
        stock = reference(GPT2)
        assert server.token_ids("Monday,", max_new_tokens=8) == stock.greedy(
            stock.tokenizer.encode("Monday,"), 8
        )
        assert "there is no C++ compiler" in server.log()
        assert "Execution: eager" in server.log()


@pytest.mark.release
@local_only
def test_sigterm_during_a_download_exits(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(120)
        address = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path)}
        with start("acme/small", env=variables) as server, silent_hub.accept()[0]:
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.process.terminate()
            assert server.process.wait(5) == 0
    assert_all_end(children)


@pytest.mark.release
def test_sigterm_during_warmup_exits_and_leaves_nothing(tmp_path):
    # An empty cache keeps it compiling.
    with start(GPT2, *SMALL_LIMITS, "--execution", "compile", "--compile-cache", str(tmp_path)) as server:
        server.wait_until(lambda: any(tmp_path.glob("inductor/*/*.cpp")))
        statuses = [
            server.http.get(route).status_code for route in ("/live", "/metrics", "/ready", "/health")
        ]
        assert statuses == [200, 200, 503, 503]
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Connected" not in server.log()
    assert_all_end(children)


@pytest.mark.release  # test_draining.py has the quick form
def test_sigterm_during_a_stream_finishes_it_and_turns_new_work_away():
    with launch(GPT2, *EAGER) as server:
        events = server.stream("Monday,", max_new_tokens=250, ignore_eos=True)
        next(events)
        server.process.terminate()
        server.wait_until(lambda: not server.is_ready())
        assert httpx.post(f"{server.url}/generate", json={"inputs": "Hi"}).status_code == 503
        assert [event["index"] for event in events] == list(range(2, 251))
        assert server.process.wait(30) == 0
