import argparse
import json
import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, read_settings, read_values
from tgi_server.config.config import Config, settings_tagged
from tgi_server.config.groups import Tag
from tgi_server.config.logs import _Formatter, hide_in_logs
from tgi_server.protocol.errors import ConfigError


def read(flags="", **variables):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return read_settings(parser.parse_args(flags.split()), {"MODEL_ID": "m"} | variables)


def test_the_command_line_wins_over_the_environment():
    config = read("--max-total-tokens 300 -p 81", MAX_TOTAL_TOKENS="200", BATCH_BUCKET_SIZE="32").config
    assert config.scheduler.max_total_tokens == 300
    assert config.server.port == 81
    assert config.buckets.batch_bucket_size == 32


@pytest.mark.parametrize(
    ("flags", "variables", "field", "value"),
    [
        ("--max-input-length 7", {}, "max_input_tokens", 7),
        ("--max-input-length 7", {"MAX_INPUT_TOKENS": "9"}, "max_input_tokens", 7),
        ("", {"USE_PREFIX_CACHING": "0"}, "prefix_caching", False),
        ("", {"JSON_OUTPUT": "True"}, "json_output", True),
        ("--json-output", {"JSON_OUTPUT": "false"}, "json_output", True),
        ("--dtype BFloat16", {}, "dtype", "bfloat16"),
        ("--device-memory 96GiB", {}, "device_memory", 96 * 2**30),
        ("--device-memory 1.5gb", {}, "device_memory", 1_500_000_000),
        ("", {"HOSTNAME": "3f2a91c0"}, "hostname", "0.0.0.0"),
        ("", {"HOSTNAME": "123456789012"}, "hostname", "0.0.0.0"),
        ("", {"HOSTNAME": "pod_0.example.com"}, "hostname", "0.0.0.0"),
        ("", {"HOSTNAME": "(none)"}, "hostname", "0.0.0.0"),
        ("", {"HOSTNAME": "localhost"}, "hostname", "127.0.0.1"),
        ("", {"HOSTNAME": "[::1]"}, "hostname", "::1"),
        ("--hostname localhost", {}, "hostname", "127.0.0.1"),
        ("--hostname LocalHost.", {}, "hostname", "127.0.0.1"),
        ("--hostname [::1]", {"HOSTNAME": "3f2a91c0"}, "hostname", "::1"),
        ("--hostname [::]", {}, "hostname", "::"),
        ("--hostname ::ffff:127.0.0.1", {}, "hostname", "127.0.0.1"),
        ("--hostname Node-1.example.com", {}, "hostname", "node-1.example.com"),
        ("--api-key a,b --api-key c", {"API_KEY": "d"}, "api_key", ("a,b", "c")),
        ("", {"API_KEY": "a,b\n"}, "api_key", ("a,b",)),
        ("--lora-adapters a,b --lora-adapters c", {}, "lora_adapters", ("a", "b", "c")),
        ("--device-ids 0 --device-ids 2,3", {}, "device_ids", (0, 2, 3)),
        (
            '--config-override {"a":1,"b":2} --config-override {"b":3}',
            {},
            "config_override",
            '{"a": 1, "b": 3}',
        ),
        ("", {"LOG_LEVEL": "info,text_generation_router=debug"}, "log_level", "debug"),
        ("--cors-allow-origin *", {}, "cors_allow_origin", ()),
        ("--port 80", {"AIP_HTTP_PORT": "8080"}, "port", 8080),
        ("", {"PROMETHEUS_PORT": "tcp://10.0.0.1:9090"}, "prometheus_port", None),
        (
            "--cors-allow-origin HTTPS://A.example:443/ --cors-allow-origin http://b:81",
            {},
            "cors_allow_origin",
            ("https://a.example", "http://b:81"),
        ),
    ],
)
def test_each_spelling_gives_its_value(flags, variables, field, value):
    assert read(flags, **variables).config.settings()[field] == value


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--port 70000", {}, "--port cannot be '70000'.* 1 to 65535"),
        ("", {"BATCH_BUCKET_SIZE": "0"}, "BATCH_BUCKET_SIZE cannot be '0'"),
        ("", {"MAX_BATCH_SIZE": "many"}, "MAX_BATCH_SIZE.*whole number"),
        ("", {"JSON_OUTPUT": "maybe"}, "true or false"),
        ("--dtype int8", {}, "one of bfloat16, float16, float32"),
        ("--device-memory 96", {}, "give a unit"),
        ("--block-size 24", {}, "multiple of 16"),
        ("--max-input-length 5 --max-input-tokens 6", {}, "are one setting"),
        ("--max-input-tokens 9 --max-total-tokens 9", {}, r"--max-input-tokens \(9\) must be below"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", {}, r"--max-total-tokens \(9\) must be at most"),
        ("--max-batch-prefill-tokens 9 --max-batch-total-tokens 8", {}, "--max-batch-prefill-tokens"),
        (
            "",
            {"NGROK_EDGE": "edge"},
            "^NGROK_EDGE cannot be honoured: a tunnel is not supported. Remove it.$",
        ),
        ("--cors-allow-origin app.example.com", {}, "--cors-allow-origin cannot be"),
        ("--cors-allow-origin https://*.example.com", {}, "no path or wildcard"),
        ("--api-key=", {}, "--api-key cannot be used"),
        ("--api-key= --api-key=k", {}, "--api-key cannot be used: it is blank"),
        ("", {"API_KEY": "one\ntwo"}, "API_KEY cannot be used"),
        ("", {"HOSTNAME": "127.0.0.1:8080"}, "HOSTNAME cannot be .*--port"),
        ("", {"HOSTNAME": "127.0.0.256"}, "HOSTNAME cannot be"),
        ("--num-shard 2 --sharded false", {}, "at odds"),
        ("--num-shard 1 --sharded true", {}, "at odds"),
        ("--sharded true --device cpu", {}, "Give --num-shard"),
        ("--prefill-replicas 2 --data-parallel-size 2", {}, "must be below --data-parallel-size"),
        ("--device-ids 0 --ray-address auto", {}, "Ray chooses"),
        ("--ngrok", {}, "--ngrok cannot be honoured"),
    ],
)
def test_a_bad_setting_is_refused_by_name(flags, variables, message):
    with pytest.raises(ConfigError, match=message):
        read(flags, **variables)


@pytest.mark.parametrize(
    "text",
    [
        *("127.0.0.1:8080", "[::1]:8080", "localhost:80", "http://localhost", "[::1", "[localhost]", ""),
        *("127.0.0.256", "127.1", "0", "0x0", "127.0.0.1/8", "127.0.0.1,::1", "*", "a..b", "a" * 64),
    ],
)
def test_a_malformed_hostname_is_refused(text):
    with pytest.raises(ConfigError, match="--hostname cannot be"):
        read(f"--hostname={text}")


class TorchDtype:
    def __str__(self):
        return "torch.float16"


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [
        ("max_total_tokens", np.int64(300), 300),
        ("max_total_tokens", "300", 300),
        ("rope_factor", 2, 2.0),
        ("prefix_caching", False, False),
        ("prefix_caching", 0, False),
        ("dtype", TorchDtype(), "float16"),
        ("compile_cache", Path("/c"), "/c"),
        ("device_memory", 2**30, 2**30),
        ("device_ids", range(2), (0, 1)),
        ("device_ids", 0, (0,)),
        ("decode_buckets", [4, (8, 16)], ("4", "8x16")),
        ("decode_buckets", [], ()),
        ("lora_adapters", {"a": Path("/x,y")}, ("a=/x,y",)),
        ("lora_adapters", ["a", "b=/y"], ("a", "b=/y")),
        ("config_override", {"a": 1}, '{"a": 1}'),
        ("revision", None, None),
    ],
)
def test_python_values_are_read_without_being_text(name, value, parsed):
    found = read_values({"model_id": "m", name: value}, {}).settings()[name]
    assert found == parsed
    assert type(found) is type(parsed)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_batch_size", value) for value in (0, -1, 2.5, True, 2**40)),
        *(("rope_factor", value) for value in (0.5, float("nan"), True, 10**400)),
        ("prefix_caching", 2),
        ("dtype", "float8"),
        ("device_ids", [-1]),
        ("config_override", {"a": {1}}),
    ],
)
def test_a_bad_python_value_gets_the_error_of_its_flag(name, value):
    with pytest.raises(ConfigError) as from_flag:
        read_settings(argparse.Namespace(**{name: "-1" if value == [-1] else str(value)}), {"MODEL_ID": "m"})
    with pytest.raises(ConfigError) as from_value:
        read_values({"model_id": "m", name: value}, {})
    assert str(from_value.value) == str(from_flag.value)


def test_help_lists_each_flag_under_its_group():
    add_flags(parser := argparse.ArgumentParser())
    section = parser.format_help().split("\nparallel:\n")[1].split("\nscheduler:\n")[0]
    assert "--num-shard" in section
    assert "--max-total-tokens" not in section


ARTIFACT_KEYS = {
    Tag.ARTIFACT_MODEL: """rope_scaling rope_factor random_weights tokenizer_config_path lora_adapters
        max_loras max_lora_rank max_top_n_tokens chat_template default_chat_template_kwargs enable_lora""",
    Tag.ARTIFACT_DEVICE: """dtype quantize kv_cache_dtype execution disable_custom_kernels quant_config
        speculate pt_hpu_lazy_mode enable_hpu_graph limit_hpu_graph use_flash_attention
        flash_attention_recompute""",
    Tag.ARTIFACT_LIMIT: """max_input_tokens max_total_tokens max_batch_prefill_tokens max_batch_total_tokens
        max_batch_size block_size batch_bucket_size prefill_batch_bucket_size pad_sequence_to_multiple_of
        prefill_buckets decode_buckets minimal_buckets""",
}


@pytest.mark.parametrize("tag", ARTIFACT_KEYS)
def test_an_artifact_stores_the_settings_of_its_released_format(tag):
    assert set(settings_tagged(tag)) == set(ARTIFACT_KEYS[tag].split())


def test_options_that_cannot_change_an_answer_get_one_note_each():
    notes = read("--sharded false --num-shard 1 --max-waiting-tokens 7", USAGE_STATS="off", ENV="prod").notes
    assert [note.split()[0] for note in notes] == ["--max-waiting-tokens", "USAGE_STATS"]


def test_a_logged_message_stays_on_one_line():
    record = logging.LogRecord(
        "tgi_server.frontend.x", logging.INFO, "", 0, "model %s", ("a\nb\x1b[0m",), None
    )
    assert _Formatter(False).format(record).endswith(r"tgi_server.frontend: model a\nb\x1b[0m")
    assert json.loads(_Formatter(True).format(record))["fields"]["message"] == "model a\nb\x1b[0m"


# Every flag of TGI 2.3 to 3.3 and of tgi-gaudi, with a value other than our default.
TGI_FLAGS = """
api-key=k cors-allow-origin=http://a cuda-graphs=1,2 cuda-memory-fraction=0.5 disable-custom-kernels
disable-grammar-support dtype=float16 enable-prefill-logprobs env graceful-termination-timeout=1 hostname=::1
huggingface-hub-cache=/c json-output kv-cache-dtype=fp8_e5m2 lora-adapters=a master-addr=h master-port=1
max-batch-prefill-tokens=9 max-batch-size=9 max-batch-total-tokens=9 max-best-of=9 max-client-batch-size=9
max-concurrent-requests=9 max-input-length=9 max-input-tokens=9 max-stop-sequences=9 max-top-n-tokens=9
max-total-tokens=9 max-waiting-tokens=9 model-id=other ngrok ngrok-authtoken=t ngrok-edge=e num-shard=2
otlp-endpoint=127.0.0.1:1 otlp-service-name=s payload-limit=9 port=9 prometheus-port=9 quantize=awq revision=r
rope-factor=2 rope-scaling=dynamic shard-uds-path=/s sharded=true speculate=2 tokenizer-config-path=/t
trust-remote-code usage-stats=off validation-workers=9 waiting-served-ratio=1.2 watermark-delta=1
watermark-gamma=0.25 weights-cache-override=/w
"""


@pytest.mark.parametrize("option", TGI_FLAGS.split())
def test_each_of_tgis_flags_and_its_variable_is_honoured_refused_by_name_or_noted(option):
    name, _, value = option.partition("=")
    variable = name.upper().replace("-", "_")

    def outcome(source, *flags, **variables):
        try:
            config, notes = read(*flags, **variables)
        except ConfigError as error:
            return (
                "refused"
                if str(error).startswith((f"{source} cannot be", "--sharded cannot be"))
                else str(error)
            )
        if config != read().config:
            return config
        return "noted" if [note.split()[0] for note in notes] == [source] else "dropped"

    by_flag = outcome(f"--{name}", f"--{option}")
    assert by_flag in ("refused", "noted") or isinstance(by_flag, Config)
    assert name == "env" or outcome(variable, **{variable: value or "true"}) == by_flag


def test_the_key_shows_in_no_message():
    assert "s3cret" not in repr(read("--api-key s3cret --api-key s3cret2").config)
    with pytest.raises(ConfigError) as refusal:
        read(API_KEY="s3cret\x07")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["MODEL_ID", "AIP_HEALTH_ROUTE", "COMPILE_CACHE"])
def test_bytes_that_are_not_utf8_are_refused(name):
    with pytest.raises(ConfigError, match=f"{name} cannot be .*UTF-8"):
        read(**{name: "a\udcc0"})


def test_a_secret_that_a_library_quotes_is_hidden():
    hide_in_logs("k3y-of-the-server")
    try:
        raise ValueError("k3y-of-the-server")
    except ValueError:
        message = f"https://me:pass@hub.example refused hf_{'a' * 30}"
        record = logging.LogRecord("httpx", logging.ERROR, "", 0, message, None, sys.exc_info())
    text = _Formatter(False).format(record)
    assert "https://[hidden]@hub.example refused [hidden]" in text
    assert "k3y" not in text


def test_exported_variables_are_restored_or_removed(monkeypatch):
    monkeypatch.setenv("KEPT", "")
    monkeypatch.delenv("ADDED", raising=False)
    with environment.exported({"KEPT": "1", "ADDED": "2"}):
        assert environment.variables().items() >= {"KEPT": "1", "ADDED": "2"}.items()
    assert os.environ["KEPT"] == ""
    assert "ADDED" not in os.environ
