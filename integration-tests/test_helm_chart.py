"""The chart in deploy/helm, against helm, Kubernetes' schemas and the launcher."""

import json
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.utils.version import VERSION

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

DEPLOY = Path(__file__).parents[1] / "deploy"
VALUES = {
    "defaults": "{}",
    "rag": """
        embeddingModel: intfloat/e5-small-v2
        rerankerModel: cross-encoder/ms-marco-MiniLM-L6-v2
        secret: {name: keys, apiKey: "", apiKeysFile: keys.yaml}
        monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
        flags: {prometheus-port: 9000}
        """,
    "cards": """
        cards: 4
        revision: "0123"
        port: 9000
        gracefulTerminationTimeout: 300
        cache: {existingClaim: models}
        strategy: {type: Recreate}
        tolerations: [{key: habana.ai/gaudi, operator: Exists}]
        env: [{name: HF_HUB_OFFLINE, value: "1"}]
        flags:
          max_batch_total_tokens: 2000000
          warmup: off
          prefix-caching: false
          served-model-name: [a, "b: #c"]
          config-override: {rope_theta: 1000000}
          lora-adapters: {sql: /data/sql}
        """,
    "cpu": """
        cards: 0
        image: tgi-hpu:cpu
        replicas: 2
        autoscaling: {enabled: false}
        cache: {enabled: false}
        service: {type: NodePort}
        secret: {hfToken: "", apiKey: ""}
        allowNoKey: true
        """,
}


def helm(command, values, *arguments):
    words = ["helm", command, *arguments, DEPLOY / "helm", "--values", "-"]
    return subprocess.run(words, input=values, capture_output=True, text=True)


def render(values):
    run = helm("template", values, "llm")
    assert run.returncode == 0, run.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(run.stdout)}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def config_of(container):
    return read_settings(read_flags(container["args"]), {}).config


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_passes_lint_and_fits_the_schema(name):
    lint = helm("lint", VALUES[name], "--strict")
    assert lint.returncode == 0, lint.stdout + lint.stderr
    for each in render(VALUES[name]).values():
        if not each["apiVersion"].startswith("monitoring.coreos.com"):  # Kubernetes has no schema for these
            kubernetes_validate.validate(each, "1.32", strict=True)


def test_the_manifest_is_what_the_chart_generates(tmp_path):
    subprocess.run(["make", "manifest", f"MANIFEST={tmp_path}/new.yaml"], cwd=DEPLOY.parent, check=True)
    # Releases of helm differ in their blank lines.
    stored, new = (
        [line for line in path.read_text().splitlines() if line]
        for path in (DEPLOY / "kubernetes/server.yaml", tmp_path / "new.yaml")
    )
    assert stored == new, "Run `make manifest`."
    assert yaml.safe_load((DEPLOY / "helm/Chart.yaml").read_text())["appVersion"] == VERSION


def test_values_reach_the_launcher_as_they_were_meant():
    objects = render(VALUES["cards"])
    pod, container = pod_of(objects)
    expected = {
        "num_shard": 4,
        "revision": "0123",
        "port": 9000,
        "max_batch_total_tokens": 2_000_000,
        "warmup": "off",
        "prefix_caching": False,
        "served_model_name": ("a", "b: #c"),
        "config_override": '{"rope_theta":1000000}',
        "lora_adapters": ("sql=/data/sql",),
        "graceful_termination_timeout": 300,
    }
    assert config_of(container).settings().items() >= expected.items()
    assert container["ports"][0]["containerPort"] == 9000
    assert pod["terminationGracePeriodSeconds"] == 320
    limits = {"habana.ai/gaudi": 4, "hugepages-2Mi": "48000Mi", "memory": "64Gi"}
    assert container["resources"]["limits"] == limits
    assert "PersistentVolumeClaim" not in objects
    replicas = config_of(pod_of(render("{cards: 2, flags: {data-parallel-size: 2}}"))[1]).parallel
    assert (replicas.num_shard, replicas.data_parallel_size) == (None, 2)


def test_a_rag_stack_has_its_models_its_keys_and_its_monitoring():
    objects = render(VALUES["rag"])
    pod, container = pod_of(objects)
    flags = read_flags(container["args"])
    assert flags.embedding_model == "intfloat/e5-small-v2"
    assert flags.reranker_model == "cross-encoder/ms-marco-MiniLM-L6-v2"
    mount, secret = container["volumeMounts"][1], pod["volumes"][1]["secret"]
    assert flags.api_keys_file == f"{mount['mountPath']}/{secret['items'][0]['path']}"
    assert (secret["secretName"], [each["name"] for each in container["env"]]) == ("keys", ["HF_TOKEN"])
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(
        (DEPLOY / "monitoring/alerts.yaml").read_text()
    )
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["tgi-hpu.json"]) == dashboard
    pod_labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["PodMonitor"]["spec"]["selector"]["matchLabels"] == pod_labels


@pytest.mark.parametrize(
    ("flags", "scraped"), [("{}", 8080), ("{prometheus_port: 9000}", 9000), ("{prometheus-port: 8080}", 8080)]
)
def test_prometheus_scrapes_the_metrics_port_which_the_service_leaves_out(flags, scraped):
    objects = render(f"{{flags: {flags}, monitoring: {{podMonitor: true}}}}")
    ports = {each["name"]: each["containerPort"] for each in pod_of(objects)[1]["ports"]}
    assert ports[objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"]] == scraped
    annotations = objects["Deployment"]["spec"]["template"]["metadata"]["annotations"]
    assert annotations["prometheus.io/port"] == str(scraped)
    assert [ports[each["targetPort"]] for each in objects["Service"]["spec"]["ports"]] == [8080]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("flags: {api_key: s3cret}", "use the value secret.apiKey"),
        ("flags: {port: 80}", "use the value port"),
        ("secret: {apiKey: ''}", "would have no key"),
        ("replicas: 3", "no effect with autoscaling"),
        ("revision: 0123", "revision"),
        ("embedingModel: m", "embedingModel"),
    ],
)
def test_values_that_would_be_misread_are_refused(values, cause):
    run = helm("template", values, "llm")
    assert run.returncode != 0
    assert cause in run.stderr
