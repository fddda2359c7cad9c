"""vLLM's flags and `LLM` arguments are honoured, noted or refused by name."""

import shlex

import pytest

from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.config.config import SETTINGS
from tgi_server.config.vllm_options import ALIASES, VLLM_FLAGS
from tgi_server.entrypoints.llm.settings import read_arguments
from tgi_server.protocol.errors import ConfigError

TEMPLATE = "{% for m in messages %}\n{% generation %}é {{ m.content }}{% endgeneration %}\n{% endfor %}\n"


def read(line, **variables):
    return read_settings(read_flags(shlex.split(line)), variables)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--host ::1 -tp 2 -pp 2 -dp 2", "--hostname ::1 --num-shard 2 --pipeline-parallel-size 2 -dp 2"),
        ("--tensor_parallel_size=2 --num-shard 2 -p81", "--num-shard 2 --port 81"),
        ("--max-model-len 32k", "--max-total-tokens 32000"),
        (
            "--max-model-len 32K --max_num_batched_tokens 1.1k",
            "--max-total-tokens 32768 --max-batch-prefill-tokens 1100",
        ),
        ("--max-model-len -1 --dtype auto --kv-cache-dtype auto --task auto --load-format auto", ""),
        ("--task embed", "--model-task pooling"),
        ("--runner generate", "--model-task generate"),
        ("--dtype half --kv-cache-dtype fp8", "--dtype float16 --kv-cache-dtype fp8_e4m3fn"),
        ("--gpu-memory-utilization 0.9 --max-num-seqs 8", "--cuda-memory-fraction 0.9 --max-batch-size 8"),
        ("--kv-offloading-size 1.5", "--kv-offload-size 1536MiB"),
        ("--enforce-eager --no-enable-prefix-caching", "--execution eager --prefix-caching false"),
        ("--download_dir /a_b --load-format dummy", "--huggingface-hub-cache /a_b --random-weights"),
        ("""--lora-modules a=/x '{"name": "b", "path": "/y"}'""", "--lora-adapters a=/x,b=/y"),
        ("""--limit-mm-per-prompt '{"image": 2, "video": 0}'""", "--max-images 2"),
        ("--served-model-name a b", "--served-model-name a --served-model-name b"),
    ],
)
def test_a_vllm_command_line_gives_our_settings(theirs, ours):
    assert read(f"m {theirs}") == read(f"--model m {theirs}") == read(f"--model-id m {ours}")


def test_llm_takes_the_same_names(monkeypatch):
    monkeypatch.delenv("COMPILE_CACHE", raising=False)  # `LLM` reads it, and `read` has no variables
    arguments = {"dtype": "auto", "gpu_memory_utilization": 0.9, "enforce_eager": True, "max_model_len": 512}
    arguments |= {"enable_lora": True, "max_lora_rank": 8, "enable_prefix_caching": False, "swap_space": 4}
    ours = (
        "--cuda-memory-fraction 0.9 --execution eager --max-total-tokens 512 --enable-lora --max-lora-rank 8"
    )
    ours += " --prefix-caching false --log-level warn --max-stop-sequences 256"
    assert read_arguments("m", arguments) == read(f"m {ours}").config
    assert read_arguments("m", {"enforce_eager": False, "execution": "graphs"}).platform.execution == "graphs"
    with pytest.raises(ConfigError, match="--kv-transfer-config cannot be honoured: --prefill-replicas"):
        read_arguments("m", {"kv_transfer_config": {"kv_role": "kv_both"}})


@pytest.mark.parametrize(
    ("fields", "draft_model"),
    [
        ({"method": "ngram", "prompt_lookup_max": 4}, None),
        ({"model": "a/small", "revision": "v2", "draft_tensor_parallel_size": 1}, "a/small@v2"),
        ({"method": "eagle3", "model": "a/head"}, "a/head"),
        ({"method": "deepseek_mtp"}, "mtp"),
    ],
)
def test_speculative_config_gives_the_count_and_the_draft(fields, draft_model):
    config = read_arguments("m", {"speculative_config": fields | {"num_speculative_tokens": 2}})
    assert (config.scheduler.speculate, config.scheduler.draft_model) == (2, draft_model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculative_config": {"method": "ngram"}}, "needs num_speculative_tokens"),
        (
            {"speculative_config": {"method": "medusa", "model": "a", "num_speculative_tokens": 2}},
            "the method",
        ),
        ({"speculative_config": {"speculative_token_tree": "[(0,)]"}}, "speculative_token_tree cannot be"),
        ({"draft_model": "a"}, "give --speculate"),
        ({"speculate": 2, "draft_quantize": "int4"}, "without --draft-model"),
    ],
)
def test_speculative_settings_that_cannot_work_are_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        read_arguments("m", arguments)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model-id other", "--model-id and --model are one setting"),
        ("--max-model-len 3x", "--max-model-len cannot be '3x'"),
        ("--max-model 9", "there is no flag --max-model"),
        ("--enforce-eager --execution graphs", "--execution and --enforce-eager are one setting"),
        ("--quantization inc", "QUANT_CONFIG alone"),
        ("--task classify", "--task"),
        ("""--limit-mm-per-prompt '{"video": 1}'""", "only images"),
        ("--served-model-name a --lora-modules a=/x", "also an adapter's name"),
        ("--chat-template missing.jinja", "no such file"),
        ("--chat-template '{% if %}'", "line 1 is not valid Jinja"),
        ("""--default-chat-template-kwargs '{"tools": 1}'""", "sets `tools` itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_cause(flags, message):
    with pytest.raises(ConfigError, match=message):
        read(f"m {flags}")


def test_the_parser_flags_share_one_note_and_so_do_vllms_variables():
    flags = "m --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    config, notes = read(flags, VLLM_GRAPH_RESERVED_MEM="0.1", VLLM_PROMPT_BS_BUCKET_MAX="1")
    assert config == read("m").config
    assert [note.partition(" have no effect")[0] for note in notes] == [
        "--enable-auto-tool-choice, --reasoning-parser, --tool-call-parser",
        "VLLM_GRAPH_RESERVED_MEM, VLLM_PROMPT_BS_BUCKET_MAX",
    ]


def test_vllms_names_are_no_variables():
    assert not SETTINGS.keys() & (ALIASES | VLLM_FLAGS).keys()
    variables = {name.upper(): "7" for name in ALIASES | VLLM_FLAGS}
    assert read("", MODEL_ID="m", **variables) == read("m")


def test_a_chat_template_is_text_or_a_file_as_saved_on_windows(tmp_path):
    (path := tmp_path / "a b.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    for value in path, TEMPLATE:
        assert read_arguments("m", {"chat_template": value}).model.chat_template == TEMPLATE
    for name, data, cause in (
        ("wide.jinja", TEMPLATE.encode("utf-16"), "not in UTF-8"),
        ("empty.jinja", b"", "has no Jinja template"),
        ("chat_template.json", b'{"chat_template": "{{ 1 }}"}', "--tokenizer-config-path"),
    ):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ConfigError, match=cause):
            read_arguments("m", {"chat_template": tmp_path / name})
