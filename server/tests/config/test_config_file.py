import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.protocol.errors import ConfigError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "server.yaml"

    def read(text, flags="", encoding="utf-8", **variables):
        path.write_text(text, encoding=encoding)
        flags = read_flags([*flags.split(), "--config", str(path)])
        return read_settings(flags, {"MODEL_ID": "m"} | variables).config

    return read


@pytest.mark.parametrize(
    ("text", "setting", "value"),
    [
        ("max-total-tokens: 2048", "max_total_tokens", 2048),
        ("max_model_len: 32k", "max_total_tokens", 32000),
        ("--tensor-parallel-size: 2", "num_shard", 2),
        ("model: org/name # a comment", "model_id", "org/name"),
        ("warmup: off", "warmup", "off"),
        ("revision: 1e10", "revision", "1e10"),
        ("revision: 0123", "revision", "0123"),
        ("revision: 1.10", "revision", "1.10"),
        ("revision: 2024-01-05", "revision", "2024-01-05"),
        ("hostname: ::1", "hostname", "::1"),
        ("trust-remote-code: yes", "trust_remote_code", True),
        ("enable-prefix-caching: False", "prefix_caching", False),
        ("api-key: [007, 'a,b']", "api_key", ("007", "a,b")),
        ("served-model-name:\n  - no\n  - 3.10", "served_model_name", ("no", "3.10")),
        ("device-ids: [4, 5]", "device_ids", (4, 5)),
        ("decode-buckets: [8x16, [4, 8]]", "decode_buckets", ("8x16", "4x8")),
        ("lora-adapters: {sql: /a/b}", "lora_adapters", ("sql=/a/b",)),
        ("lora-modules: [{name: sql, path: /a/b}]", "lora_adapters", ("sql=/a/b",)),
        ("lora-adapters: []", "lora_adapters", ()),
        (
            "hf-overrides: {a: 1e6, b: True, c: '7'}",
            "config_override",
            '{"a": 1000000.0, "b": true, "c": "7"}',
        ),
        ("hf-overrides: '{\"a\": 1}'", "config_override", '{"a": 1}'),
        ("limit-mm-per-prompt: {image: 2}", "max_images", 2),
        ("# nothing\n", "model_id", "m"),
    ],
)
def test_a_value_means_what_it_would_as_a_flag(read, text, setting, value):
    assert read(text).settings()[setting] == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(read, encoding):
    assert read("port: 81\r\nrevision: é\r\n", encoding=encoding).model.revision == "é"


def test_a_flag_wins_under_any_name_and_the_file_wins_over_variables(read):
    text = "model-id: a\nmax-model-len: 100\nport: 81\napi-key: [one, two]"
    config = read(text, "b --max-total-tokens 200 --api-key three", PORT="80", DTYPE="float16")
    assert (config.model.model_id, config.scheduler.max_total_tokens) == ("b", 200)
    assert (config.server.api_key, config.server.port, config.model.dtype) == (("three",), 81, "float16")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "port: 1\nmax-totl-tokens: 5",
            "line 2: there is no flag --max-totl-tokens (did you mean --max-total-",
        ),
        ("MAX_TOTAL_TOKENS: 5", "did you mean --max-total-tokens?"),
        ("quant-config: a.json", "set the variable QUANT_CONFIG"),
        ("port: 1\nport: 2", "line 2: port repeats the setting of line 1"),
        ("max-total-tokens: 9\nmax_model_len: 9", "repeats the setting of line 1"),
        ("\nport: many", "line 2: port cannot be 'many'"),
        ("revision: [a, b]", "cannot be a list"),
        ("config: other.yaml", "cannot include"),
        ("ssl-keyfile: a", "cannot be honoured"),
        ("default-chat-template-kwargs: {enable_thinking: no}", "write true, false"),
        ("config-override: {a: 1, a: 2}", "has a key twice"),
        ("config-override:\n  a:", "has a key without a value"),
        ("config-override: &a {a: *a}", "contains itself"),
        ("- port", "does not map flags"),
        ("port: 1\n\tdtype: half", "line 2 is not valid YAML"),
        ("api-key:", "has no value"),
        ("api-key: []", "it is blank"),
        ("api-key: #S3CRET", "has no value"),
        ('api-key: "${S3CRET}"', "is not expanded"),
        ("api-key: *S3CRET", "not valid YAML"),
        ("api-key: !S3CRET", "has a YAML tag"),
        ("api-key: !S3CRET!x", "not valid YAML"),
        ('api-key: "S3CRET', "not valid YAML"),
        ("api-key: S3CRETé", "cannot be used"),
        ("api-key:S3CRET", "does not map flags"),
        ("{api-key:S3CRET}", "is not a flag"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_secrets(read, text, cause):
    with pytest.raises(ConfigError) as refusal:
        read(text)
    assert cause in str(refusal.value)
    assert "S3CRET" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.yaml cannot be read \(No such file"):
        read_settings(read_flags(["--config", str(tmp_path / "none.yaml")]), {})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.dictionaries(st.text("abno01", min_size=1), st.none() | st.integers() | st.text("no01.:- ")))
def test_an_object_survives_as_yaml_and_as_json(read, fields):
    for text in (yaml.safe_dump({"hf-overrides": fields}), json.dumps({"hf-overrides": fields})):
        assert json.loads(read(text).model.config_override) == fields
