"""Ranks on a Ray cluster of two nodes."""

import json
import subprocess
import sys

import grpc
import httpx
import psutil
import pytest

import gaudi
from harness import SMALL_LIMITS, SMOLLM, assert_all_end, launch, local_only, reference
from parallel_checks import DATA, PIPELINE, TENSOR, assert_right_answers, survives
from ray_cluster import ray_cluster, rerun_in_own_network
from small_models import save_model
from tgi_server.protocol import rpc

pytestmark = [pytest.mark.release, local_only]


@pytest.fixture
def cluster(request):
    """None where the test has been handed on."""
    reference(SMOLLM)
    if rerun_in_own_network(request):
        yield None
    else:
        with ray_cluster() as cluster:
            yield cluster


def ranks():
    ours = psutil.Process().children(recursive=True)
    return [
        each for each in ours if each.status() != "zombie" and "engine_process" in " ".join(each.cmdline())
    ]


def listening(process):
    return [each.laddr for each in process.net_connections("inet") if each.status == psutil.CONN_LISTEN]


def test_engines_hand_over_with_their_secret_and_refuse_others(cluster, tmp_path):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=4")
    model_id = save_model(tmp_path, vocab_size=50257)
    flags = TENSOR, "2", DATA, "2", "--prefill-replicas", "1", "--ray-address", cluster.address
    with launch(model_id, *SMALL_LIMITS, *flags) as server:
        assert_right_answers(server, model_id)
        assert server.metric("tgi_handover_recomputed_blocks_total") == 0
        # Each replica is on one host, so only its engine's port is on the node's address.
        exposed = [each for rank in ranks() for each in listening(rank) if not each.ip.endswith("127.0.0.1")]
        assert [each.ip.removeprefix("::ffff:") for each in exposed] == ["127.0.0.2"] * 2
        for address in exposed:
            with grpc.insecure_channel(f"127.0.0.2:{address.port}", rpc.CHANNEL_OPTIONS) as channel:
                call = channel.unary_unary(rpc.method_path("info")).future(rpc.encode(()), timeout=60)
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_worker_answers_kuberays_probe(cluster):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=0", "--dashboard-agent-listen-port=0")
    cluster.add_node("--num-cpus=1", "--dashboard-agent-listen-port=52365")
    with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60) as kubelet:
        assert kubelet.get("http://127.0.0.3:52365/api/healthz").status_code == 200


def run_program(*lines):
    program = "\n".join(("from tgi_server import LLM, SamplingParams", *lines))
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)


def test_the_library_generates_on_a_node_and_raises_what_a_rank_refuses(cluster):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=1")
    arguments = f"{SMOLLM!r}, ray_address={cluster.address!r}, dtype='float32', max_total_tokens=64"
    result = run_program(
        f"with LLM({arguments}) as llm:",
        "    [result] = llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=4))",
        "print(result.outputs[0].token_ids)",
        f"LLM({arguments}, decode_buckets=[999])",
    )
    assert result.stdout == f"{reference(SMOLLM).greedy([1, 2, 3], 4)}\n", result.stderr
    assert "StartupError: --decode-buckets cannot have 999" in result.stderr


def test_an_address_without_a_cluster_is_refused_after_one_attempt(cluster):
    if cluster is None:
        return
    result = run_program(f"LLM({SMOLLM!r}, ray_address={cluster.address!r})")
    assert f"StartupError: Ray does not answer at {cluster.address}" in result.stderr


def test_one_replica_spans_both_nodes(cluster):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=1"), cluster.add_node("--num-cpus=1")
    flags = PIPELINE, "2", "--ray-address", cluster.address, "--json-output"
    with launch(SMOLLM, *SMALL_LIMITS, *flags) as server:
        assert_right_answers(server, SMOLLM)
        assert survives(server, SMOLLM, ranks()[1].kill)
        messages = [json.loads(line)["fields"]["message"] for line in server.log().splitlines()]
        assert "Replica 0 has its ranks on 127.0.0.2, 127.0.0.3." in messages
        processes = ranks()
        assert len(processes) == 2
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert_all_end(processes)


def test_a_lost_node_loses_no_request_and_a_new_one_is_used(cluster):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=1")
    kill = cluster.add_node("--num-cpus=1")
    with launch(SMOLLM, *SMALL_LIMITS, DATA, "2", "--ray-address", cluster.address) as server:
        assert_right_answers(server, SMOLLM)
        assert survives(server, SMOLLM, kill)
        cluster.add_node("--num-cpus=1")
        server.wait_until(lambda: "is back" in server.log())
        assert_right_answers(server, SMOLLM)
        processes = ranks()
        server.process.kill()
    assert_all_end(processes, 30)


def test_gaudi_ranks_ask_for_rays_hpu_resource(cluster, tmp_path):
    if cluster is None:
        return
    cluster.add_node("--num-cpus=4")
    cluster.add_node("--num-cpus=2", '--resources={"HPU": 2}', env=gaudi.environment(count=2))
    model_id = save_model(tmp_path, vocab_size=50257)
    flags = TENSOR, "2", "--ray-address", cluster.address, "--execution", "graphs"
    with launch(model_id, *SMALL_LIMITS, *flags) as server:
        assert_right_answers(server, model_id)
        assert "ranks on 127.0.0.3, 127.0.0.3" in server.log()
        assert server.http.get("/info").json()["model_device_type"] == "hpu"
        assert sorted(rank.environ()["HABANA_VISIBLE_MODULES"] for rank in ranks()) == ["0", "1"]
