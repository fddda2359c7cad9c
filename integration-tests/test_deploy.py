"""The files in deploy/, against Kubernetes' schemas, promtool and the server itself."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.config.parallel import ParallelLayout
from tgi_server.entrypoints.http.endpoints import endpoints
from tgi_server.frontend.metrics import Metrics, RouterState

DEPLOY = Path(__file__).parents[1] / "deploy"
ALERTS, DASHBOARD = DEPLOY / "monitoring/alerts.yaml", DEPLOY / "monitoring/dashboard.json"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes/server.yaml").read_text())}
QUERIES = [each["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for each in panel["targets"]]
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus' promtool")


def promtool(*arguments):
    run = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("kind", OBJECTS)
def test_the_manifest_fits_the_schema(kind):
    kubernetes_validate.validate(OBJECTS[kind], "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS[kind] | {"spec": OBJECTS[kind]["spec"] | {"x": 1}}, "1.32", True)


def test_the_pod_fits_the_launcher():
    pod = OBJECTS["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    config = read_settings(read_flags(container["args"]), {}).config
    assert [port["containerPort"] for port in container["ports"]] == [config.server.port]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + config.supervision.graceful_termination_timeout + 5
    open_paths = {each.path for group in endpoints(config).values() for each in group if each.is_open}
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert set(probes) <= open_paths


def test_the_ray_example_fits_the_schema_and_the_launcher():
    """KubeRay's own fields are in no schema that comes with Kubernetes."""
    cluster, *others = yaml.safe_load_all((DEPLOY / "kubernetes/ray-cluster.yaml").read_text())
    head, [workers] = cluster["spec"]["headGroupSpec"], cluster["spec"]["workerGroupSpecs"]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in (head, workers)]
    for each in (*pods, *others):
        kubernetes_validate.validate(each, "1.32", strict=True)
    config = read_settings(read_flags(pods[0]["spec"]["containers"][0]["args"]), {}).config
    cards = pods[1]["spec"]["containers"][0]["resources"]["limits"]["habana.ai/gaudi"]
    assert json.loads(json.loads(workers["rayStartParams"]["resources"])) == {"HPU": cards}
    assert ParallelLayout.of(config).size == workers["replicas"] * cards


def test_the_ray_extra_has_the_agent_that_kuberay_probes():
    """Plain `ray` starts no HTTP agent, so its workers would never be ready."""
    assert re.search(
        r'^ray = \["ray\[default\]', (DEPLOY.parent / "pyproject.toml").read_text(), re.MULTILINE
    )


def test_only_metrics_and_labels_that_exist_are_named():
    text = Metrics(lambda: RouterState(True, 0, 1, 0)).render().decode()
    served = set(re.findall(r"^tgi_\w+", text, re.MULTILINE))
    files = "".join(path.read_text() for path in (ALERTS, DASHBOARD, DEPLOY / "kubernetes/server.yaml"))
    assert {"tgi_load", "tgi_ready"} <= set(re.findall(r"\btgi_\w+", files)) <= served
    for name, label, values in re.findall(r'(tgi_\w+)\{(\w+)=~?"(.*?)"', ALERTS.read_text()):
        assert all(f'{name}{{{label}="{value}"}}' in text for value in values.split("|"))


@needs_promtool
def test_the_rules_and_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "queries.yaml")


@needs_promtool
def test_each_alert_fires_on_its_own_trouble_alone(tmp_path):
    healthy = {"tgi_ready": "1+0x60", "tgi_request_count": "0+100x60", "tgi_request_success": "0+100x60"}
    troubles = {
        "TgiNotReady": "tgi_ready",
        "TgiEngineRestarting": "tgi_engine_restarts_total",
        "TgiRequestsFailing": 'tgi_request_failure{err="timeout"}',
        "TgiOverloaded": 'tgi_request_failure{err="overloaded"}',
        "TgiCacheTooSmall": "tgi_preemptions_total",
        "TgiCompilingWhileServing": 'tgi_compilations_total{phase="serving"}',
        "TgiCpuFallbacks": "tgi_cpu_fallbacks_total",
    }
    assert ["TgiServerGone", "TgiPodGone", *troubles] == [rule["alert"] for rule in RULES]
    tests = []
    for alert, trouble in troubles.items():
        series = dict.fromkeys(troubles.values(), "0+0x60") | healthy
        series[trouble] = "0+0x60" if trouble == "tgi_ready" else "0+30x60"
        tests.append(firing(series, "45m", alert))
    check_alerts(tmp_path, tests)


@needs_promtool
def test_an_alert_fires_for_a_lost_pod_but_not_for_a_replaced_or_a_surplus_one(tmp_path):
    def pods(*lives, wanted=None):
        labels = 'job="pods",namespace="ml",app="llm"'
        series = {f'tgi_ready{{{labels},instance="{n}"}}': life for n, life in enumerate(lives)}
        return series | {'kube_deployment_spec_replicas{namespace="ml",deployment="llm"}': wanted or "_"}

    stays, goes, vanishes, comes = "1x120", "1x30 stale", "1x30", "_x25 1x95"
    tests = [
        firing(pods(goes), "40m", "TgiServerGone"),
        firing(pods(vanishes), "10h", "TgiServerGone"),
        firing({'tgi_ready{job="plain",instance="a"}': goes}, "40m", "TgiServerGone"),
        firing(pods(stays, goes), "40m", "TgiPodGone"),
        firing(pods(stays, vanishes, wanted="2x120"), "45m", "TgiPodGone"),
        firing(pods(stays, goes, wanted="2x30 1x90"), "40m"),
        *(firing(pods(goes, comes), f"{minutes}m") for minutes in (28, 40, 90)),
        firing({'up{job="other"}': "0x60"}, "40m"),
    ]
    check_alerts(tmp_path, tests)


def firing(series, time, *alerts):
    """Returns a promtool test in which exactly these alerts fire."""
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": time}
    query["exp_samples"] = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [query]}


def check_alerts(folder, tests):
    (folder / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", folder / "tests.yaml")
