"""Tests of the TGI report, on a small synthetic checkout with a few items of each kind."""

import json
import shutil
from pathlib import Path

import pytest

from tgi_rebase import RebaseError
from tgi_rebase.tgi import report
from tgi_rebase.tgi.waivers import WAIVERS, waiver
from tgi_server import protocol

ROUTER = """
fn app() {
    Router::new().route("/generate", post(generate)) // .route("/commented", get(no))
        .route(
            "/v2/models/:name/versions/:version",
            get(metadata),
        );
    metrics::counter!("tgi_request_failure", "err" => "overloaded").increment(1);
}
#[cfg(test)]
mod tests {
    fn only() { metrics::gauge!("tgi_in_a_test"); }
}
"""
LAUNCHER = """
enum Dtype {
    /// One, with a Capital, in its comment
    Float16,
    #[clap(name = "bfloat16")]
    BFloat16,
}
struct Args {
    /// See https://example.com
    #[clap(default_value = "128", long, env)]
    max_concurrent_requests: usize,
    #[clap(long, env, value_enum)]
    dtype: Option<Dtype>,
    #[clap(long, env)]
    ngrok: bool,
}
"""
BODY = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Ask"}}}}
SCHEMAS = {
    "Ask": {"properties": {"parameters": {"allOf": [{"$ref": "#/components/schemas/Knobs"}]}}},
    "Knobs": {"type": "object", "properties": {"top_k": {"type": "integer"}}},
}
DOCUMENT = {
    "paths": {"/generate": {"post": {"requestBody": BODY, "responses": {}}}},
    "components": {"schemas": SCHEMAS},
}
PROTO = "proto/v3/generate.proto"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Returns a checkout that is already recorded. Its files have a byte-order mark and CRLF line ends."""
    files = {
        "router/src/server.rs": ROUTER,
        "backends/v3/src/queue.rs": 'metrics::gauge!("tgi_queue_size").set(0.0);',
        "launcher/src/main.rs": LAUNCHER,
        "docs/openapi.json": json.dumps(DOCUMENT),
        PROTO: Path(protocol.__file__).with_name("shard_v3.proto").read_text(),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(report, "RECORD", tmp_path / "record.json")
    report.RECORD.write_text("{}")
    assert report.rebase_tgi(tmp_path, accept=True)
    return tmp_path


def lines(checkout):
    found = report.compare(report.read_interface(checkout), json.loads(report.RECORD.read_text()))
    return {(line.change, line.name, line.status) for line in found}


WAIVED = ("unchanged", "flag --ngrok", "waived")


def test_the_recorded_release_leaves_only_waivers(checkout):
    assert lines(checkout) == {WAIVED}


@pytest.mark.parametrize(
    ("file", "old", "new", "change", "name", "status"),
    [
        (
            "router/src/server.rs",
            "new()",
            'new().route("/v1/x", put(x))',
            "added",
            "route PUT /v1/x",
            "UNSUPPORTED",
        ),
        (
            "router/src/server.rs",
            "new()",
            'new().route("/live", get(x))',
            "added",
            "route GET /live",
            "supported",
        ),
        (
            "router/src/server.rs",
            '.route("/generate", post(generate))',
            "",
            "removed",
            "route POST /generate",
            "",
        ),
        ("docs/openapi.json", '"top_k"', '"top_a": {}, "top_k"', "added", "field Knobs.top_a", "UNSUPPORTED"),
        ("docs/openapi.json", '"top_k"', '"seed": {}, "top_k"', "added", "field Knobs.seed", "supported"),
        ("docs/openapi.json", "integer", "number", "changed", "field Knobs.top_k", "UNSUPPORTED"),
        (
            "launcher/src/main.rs",
            '"128"',
            '"256"',
            "changed",
            "flag --max-concurrent-requests",
            "UNSUPPORTED",
        ),
        (
            "launcher/src/main.rs",
            "Args {",
            "Args {#[arg(long)] my_new: u8,",
            "added",
            "flag --my-new",
            "UNSUPPORTED",
        ),
        (
            "launcher/src/main.rs",
            " Float16,",
            " Float16, BigFloat,",
            "added",
            "flag --dtype big-float",
            "UNSUPPORTED",
        ),
        ("backends/v3/src/queue.rs", "gauge", "counter", "changed", "metric tgi_queue_size", "UNSUPPORTED"),
        (
            *("backends/v3/src/queue.rs", ";", '; counter!("tgi_request_failure", "err" => "odd");'),
            *("added", 'metric tgi_request_failure{err="odd"}', "UNSUPPORTED"),
        ),
        (
            *(PROTO, "  rpc Info(", "  rpc Nap(InfoRequest) returns (InfoRequest);\n  rpc Info("),
            *("added", "rpc generate.v3.Nap", "UNSUPPORTED"),
        ),
        (
            PROTO,
            "uint32 block_size",
            "string block_size",
            "changed",
            "proto generate.v3.InfoResponse #9",
            "UNSUPPORTED",
        ),
        (
            PROTO,
            "uint32 cache_len",
            "uint32 prefix_len",
            "changed",
            "proto generate.v3.Request #12",
            "waived",
        ),
        (
            PROTO,
            "uint32 cache_len",
            "uint32 priority",
            "changed",
            "proto generate.v3.Request #12",
            "UNSUPPORTED",
        ),
        (
            PROTO,
            "InfoRequest {}",
            "InfoRequest { bool all = 3; }",
            "added",
            "proto generate.v3.InfoRequest #3",
            "UNSUPPORTED",
        ),
    ],
)
def test_a_change_is_listed_and_fails_unless_it_is_supported_or_waived(
    checkout, file, old, new, change, name, status
):
    text = (checkout / file).read_text()
    assert text.count(old) == 1
    (checkout / file).write_text(text.replace(old, new))
    assert lines(checkout) - {WAIVED} == {(change, name, status)}
    record = report.RECORD.read_text()
    passes = report.rebase_tgi(checkout, accept=True)
    assert passes == (status != "UNSUPPORTED") == (report.RECORD.read_text() != record)


def test_an_unreadable_source_is_an_error_and_not_an_empty_report(checkout):
    (checkout / "router/src/server.rs").write_text("fn main() {}")
    with pytest.raises(RebaseError, match="routes finds nothing"):
        report.read_interface(checkout)
    shutil.rmtree(checkout / "router")
    with pytest.raises(RebaseError, match="has no router/src"):
        report.read_interface(checkout)


def test_every_reason_for_a_waiver_applies_to_something_on_record():
    used = {waiver(name, form) for name, form in json.loads(report.RECORD.read_text()).items()}
    assert used - {None} == set(WAIVERS.values())
