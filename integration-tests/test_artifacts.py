import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import gaudi
from harness import SMOLLM, launch, local_only, reference, run_command
from references import Reference
from small_models import random_prompt, save_model
from stored_data import FLAGS
from tgi_server import LLM, SamplingParams, StartupError
from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import read_manifest, verify, write_manifest
from tgi_server.model.artifacts.opening import with_artifact

pytestmark = local_only

LIMITS = "--max-total-tokens", "64", "--max-batch-size", "2", "--max-batch-prefill-tokens", "32"
GREEDY, PROMPT = SamplingParams(temperature=0, max_tokens=10), random_prompt(20, 0)
VERSION_1 = Path(__file__).with_name("artifact_version_1.json")
STORED = Path(__file__).with_name("stored") / "0.1.0"


def export(folder, model_id, *flags, env=None):
    result = run_command("text-generation-server", "export", folder, "--model-id", model_id, *flags, env=env)
    assert result.returncode == 0, result.stderr
    return str(folder)


def files_of(folder):
    return {
        path.relative_to(folder): path.stat().st_mtime_ns
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Of an adapter given as the model, with another beside it. Their files are then gone."""
    import peft

    folder = tmp_path_factory.mktemp("export")
    stock, answers = Reference(save_model(folder / "source/base", tie_word_embeddings=True)), {}
    for name, targets in ("merged", ["q_proj", "lm_head"]), ("beside", ["down_proj"]):
        torch.manual_seed(0)
        stock.model.lm_head.weight = torch.nn.Parameter(stock.model.lm_head.weight.clone())
        tuned = peft.get_peft_model(
            stock.model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        )
        tuned.save_pretrained(folder / "source" / name, save_embedding_layers=False)
        stock.model = tuned.merge_and_unload()
        answers[name] = stock.greedy(PROMPT, 10, top_k=len(answers) + 1)
    settings = {
        "lora_adapters": {"beside": folder / "source/beside"},
        "max_total_tokens": 64,
        "decode_buckets": [3],
    }
    with LLM(folder / "source/merged", max_batch_size=4, **settings) as llm:
        llm.export(folder / "artifact")
        plan = llm.plan
    shutil.rmtree(folder / "source")
    return folder / "artifact", answers, plan


def answer(llm, **params):
    return (
        llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=10, **params))[0].outputs[0].token_ids
    )


def test_it_starts_anywhere_with_its_plan_and_adapters_and_builds_nothing(exported, tmp_path):
    folder, answers, plan = exported
    moved = shutil.copytree(folder, tmp_path / "moved")
    before = files_of(moved)
    (compiler := tmp_path / "c++").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        with LLM.from_artifacts(moved, compile_cache=tmp_path / "empty") as llm:
            assert [answer(llm), answer(llm, adapter_id="beside")] == [answers["merged"], answers["beside"]]
            names = "decode_buckets", "prefill_buckets", "kv_cache_tokens", "execution"
            assert [llm.plan[name] for name in names] == [plan[name] for name in names]
    assert ["-E" in line.split() for line in (tmp_path / "calls").read_text().splitlines()] == [True]
    assert files_of(moved) == before


def test_other_limits_make_a_new_plan(exported, tmp_path):
    with LLM(exported[0], max_total_tokens=200, compile_cache=tmp_path) as llm:
        assert answer(llm) == exported[1]["merged"]
        assert llm.plan["max_input_tokens"] == 199


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def edit_manifest(folder, old, new):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "half-written"),
        (lambda folder: os.truncate(folder / "manifest.json", 99), "manifest.json cannot be read"),
        (lambda folder: edit_manifest(folder, ": 64", ": 65"), "manifest.json has been changed"),
        (
            lambda folder: edit_manifest(folder, '"format_version": 1', '"format_version": 2'),
            "upgrade tgi-hpu",
        ),
        (lambda folder: flip_a_bit(folder / "model/model-00001.safetensors"), "safetensors has been changed"),
        (lambda folder: flip_a_bit(next(folder.glob("compiled/kernels/*.so"))), ".so has been changed"),
        (lambda folder: (folder / "model/tokenizer.json").unlink(), "tokenizer.json cannot be read"),
    ],
)
def test_a_half_written_or_damaged_folder_is_refused(exported, tmp_path, damage, message):
    damage(folder := shutil.copytree(exported[0], tmp_path / "copy"))
    with pytest.raises(StartupError, match=message):
        LLM(folder)


def test_format_1_opens_from_another_release_and_with_windows_line_ends(tmp_path):
    """It is of a config with random weights, and has nothing compiled."""
    for name, text in json.loads(VERSION_1.read_text()).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    (path := tmp_path / "manifest.json").write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
    )
    with LLM.from_artifacts(tmp_path, tokenizer=SMOLLM) as llm:
        assert len(answer(llm, ignore_eos=True)) == 10
        assert llm.plan["max_total_tokens"] == 64


@pytest.mark.parametrize(("counts_cache_scales", "tokens"), [(True, 4096), (False, None)])
def test_an_8_bit_cache_that_was_planned_without_its_scales_is_sized_anew(
    tmp_path, counts_cache_scales, tokens
):
    for name, text in json.loads(VERSION_1.read_text()).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    manifest = read_manifest(tmp_path)
    (tmp_path / "manifest.json").unlink()
    changes = {
        "device_settings": manifest.device_settings | {"kv_cache_dtype": "fp8_e4m3fn"},
        "limits": manifest.limits | {"max_batch_total_tokens": 4096},
    }
    write_manifest(tmp_path, replace(manifest, counts_cache_scales=counts_cache_scales, **changes))
    limits = with_artifact(Config.from_settings(model_id=str(tmp_path))).scheduler
    assert (limits.max_total_tokens, limits.max_batch_total_tokens) == (64, tokens)


@pytest.mark.parametrize("stored", [10, 50])
def test_an_artifact_may_raise_the_top_tokens_limit_and_never_lowers_it(tmp_path, stored):
    folder = shutil.copytree(STORED / "artifact", tmp_path / "artifact")
    manifest = read_manifest(folder)
    (folder / "manifest.json").unlink()
    write_manifest(folder, replace(manifest, settings={"max_top_n_tokens": stored}))
    config = Config.from_settings(model_id=str(folder), compile_cache=str(tmp_path / "cache"))
    assert with_artifact(config).sampling.max_top_n_tokens == max(stored, config.sampling.max_top_n_tokens)


def test_an_export_overwrites_nothing(exported, tmp_path):
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled/notes.txt").write_text("mine")
    for folder in (tmp_path, exported[0]):
        before, result = (
            files_of(folder),
            run_command("text-generation-server", "export", folder, "--model-id", SMOLLM),
        )
        assert result.returncode == 2
        assert "is not empty" in result.stderr
        assert files_of(folder) == before


KILLED_EXPORT = """
import os, signal, sys
from tgi_server.entrypoints.cli import main

wanted, name = sys.argv.pop(1).split()

def watch(event, arguments):
    is_reading = event == "open" and arguments[1] == "r"
    if wanted == ("read" if is_reading else event) and str(arguments[0]).endswith(name):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main()
"""


@pytest.mark.parametrize(
    "moments",
    [
        pytest.param(["read plan.json"], id="checksums", marks=pytest.mark.release),
        pytest.param(
            [
                "open .unfinished-export",
                "os.mkdir artifact/model",
                "os.rename .manifest.json.draft",
                "os.remove .unfinished-export",
                "shutil.rmtree artifact/compiled",
            ],
            id="every other stage",
            marks=pytest.mark.release,
        ),
    ],
)
def test_a_killed_export_finishes_when_it_is_run_again(tmp_path, moments):
    folder, flags = tmp_path / "artifact", ("--model-id", STORED / "artifact/model", *FLAGS)
    for moment in moments:
        killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, moment, "export", folder, *flags])
        assert killed.returncode == -signal.SIGKILL, moment
    export(folder, *flags[1:])
    assert sorted(os.listdir(folder)) == ["compiled", "manifest.json", "model", "plan.json"]
    verify(folder, read_manifest(folder))


@pytest.mark.release
def test_the_launcher_serves_one_offline(tmp_path):
    failed = run_command("text-generation-server", "export", tmp_path / "artifact", "--model-id", tmp_path)
    assert failed.returncode == 2
    assert (tmp_path / "artifact/compiled").is_dir() is True
    folder = export(tmp_path / "artifact", SMOLLM, "--dtype", "float32", *LIMITS)
    offline = {
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "COMPILE_CACHE": str(tmp_path / "cache"),
    }
    with launch(folder, env=offline) as server:
        stock, info = reference(SMOLLM), server.http.get("/info").json()
        assert server.token_ids("Monday,", max_new_tokens=8) == stock.greedy(
            stock.tokenizer.encode("Monday,"), 8
        )
        assert info["max_total_tokens"] == 64


@pytest.mark.release
def test_two_cards_compile_it_one_needs_no_recipe_and_the_cpu_rebuilds(tmp_path):
    model = save_model(tmp_path / "model", vocab_size=50257)
    flags = "--execution", "graphs", "--dtype", "float32", "--block-size", "16", *LIMITS
    folder = export(tmp_path / "artifact", model, *flags, env=gaudi.environment(count=2))
    recipes = {path.relative_to("compiled") for path in files_of(folder) if "recipes" in path.parts}
    stock = Reference(model)
    wanted = stock.greedy(stock.tokenizer.encode("Monday,"), 8)
    for device, env in ("hpu", gaudi.environment()), ("cpu", {}):
        with launch(folder, "--warmup", "full", "--compile-cache", str(tmp_path / device), env=env) as server:
            assert server.token_ids("Monday,", max_new_tokens=8) == wanted
            assert f"Device: {device}" in server.log()
    [on_card], [on_cpu] = (list((tmp_path / device / "artifacts").iterdir()) for device in ("hpu", "cpu"))
    assert len(recipes) > 10
    assert set(files_of(on_card)) == recipes < set(files_of(on_cpu))
