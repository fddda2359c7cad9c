"""Adapters in slots, against PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from peft_reference import adapted, save_adapter
from references import Reference
from small_models import (
    open_engine,
    open_with_adapters,
    random_prompt,
    run,
    save_model,
    token_ids,
)
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import StartupError, ValidationError
from tgi_server.protocol.messages import Request

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
OPTIONS = {
    "plain": {"target_modules": ["q_proj", "v_proj"], "is_safe": False},
    "patterns": {
        "r": 6,
        "rank_pattern": {"k_proj": 3, "^model.layers.1.mlp.up_proj": 9},
        "alpha_pattern": {"o_proj": 30},
    },
    "scaled": {"use_rslora": True, "target_modules": ["down_proj", "gate_proj", "lm_head"]},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(llama, root / name, size=0.1, **options) for name, options in OPTIONS.items()}


def listed(folders):
    return tuple(f"{name}={folder}" for name, folder in folders.items())


def ask(number, version, length=37):
    fields = {"adapter": version, "cache_salt": version, "score_prompt": True, "ignore_eos": True}
    return Request(id=number, prompt_ids=random_prompt(length, 0), max_new_tokens=10, **fields)


def assert_as(stock, request, outputs, tolerance=1e-3):
    ids = token_ids(outputs)
    scores = [each.logprob for each in (*outputs[0].prompt_scores, *(output.token for output in outputs))]
    assert scores == pytest.approx(stock.logprobs([*request.prompt_ids, *ids]), abs=tolerance)
    assert tolerance > 1e-3 or ids == stock.greedy_choices(request.prompt_ids, ids)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"execution": "graphs"}, 1e-3),
        ({"execution": "graphs", "max_loras": 1, "speculate": 2}, 1e-3),
        ({"execution": "eager", "max_loras": 2}, 1e-3),
        ({"disable_custom_kernels": True}, 1e-3),
        ({"execution": "graphs", "quantize": "int8"}, 0.2),
        pytest.param({"execution": "compile"}, 1e-3, marks=pytest.mark.release),
    ],
    ids=str,
)
def test_three_adapters_and_the_base_share_a_batch(llama, folders, settings, tolerance):
    engine, versions = open_with_adapters(llama, lora_adapters=listed(folders), warmup="full", **settings)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    names = [*folders, None, *folders]
    requests = [ask(number, versions.get(name, ""), 37 - 5 * number) for number, name in enumerate(names)]
    stocks = {name: adapted(llama, folder) for name, folder in folders.items()} | {None: Reference(llama)}
    for name, request, outputs in zip(names, requests, run(engine, *requests), strict=True):
        assert_as(stocks[name], request, outputs, tolerance)
    assert engine.status().serving_compilations == 0


def test_neither_slots_nor_neighbours_change_a_bit(llama, folders):
    engine, versions = open_with_adapters(llama, lora_adapters=listed(folders), execution="graphs")
    requests = [ask(number, version) for number, version in enumerate(["", *versions.values()])]
    alone = [
        run(open_engine(llama, execution="graphs"), requests[0]),
        *(run(engine, each) for each in requests[1:]),
    ]
    together = run(engine, *requests)
    assert [[each.token for each in outputs] for outputs in together] == [
        [each.token for each in own] for [own] in alone
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_as_the_model_is_merged_into_its_base(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    folder = save_adapter(base, tmp_path / "adapter", size=0.1)
    assert_as(adapted(base, folder), ask(0, ""), run(open_engine(folder), ask(0, ""))[0])
    engine, versions = open_with_adapters(base, lora_adapters=(folder,), execution="graphs")
    assert_as(adapted(base, folder), ask(0, ""), run(engine, ask(0, versions[folder]))[0])


def edit_config(**fields):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


def edit_tensors(change):
    def edit(folder):
        tensors = load_file(path := folder / "adapter_model.safetensors")
        change(tensors, next(iter(tensors)))
        save_file(tensors, path)

    return edit


@pytest.fixture(scope="module")
def shelf(llama):
    return open_with_adapters(llama, adapter_dir=".", max_lora_rank=8)[0].lora


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(use_dora=True), "`use_dora`"),
        (edit_config(bias="all"), "`bias`"),
        (edit_config(modules_to_save=["norm"]), "`modules_to_save`"),
        (edit_config(init_lora_weights="pissa"), "`init_lora_weights`"),
        (edit_config(peft_type="IA3"), "`peft_type`"),
        (edit_config(an_option_of_next_year=1), "`an_option_of_next_year`"),
        (edit_config(an_option_of_next_year=0), "`an_option_of_next_year`"),
        (edit_config(kasa_config={}), "`kasa_config`"),
        (edit_config(layer_replication=[[0, 2], [1, 2]]), "`layer_replication`"),
        (edit_config(alora_invocation_tokens=[5]), "`alora_invocation_tokens`"),
        (edit_config(trainable_token_indices=[5]), "`trainable_token_indices`"),
        (edit_config(lora_bias=True), "`lora_bias`"),
        (edit_config(target_modules=["q_proj"]), "which `target_modules`"),
        (edit_config(exclude_modules=["q_proj"]), "which `exclude_modules`"),
        (edit_config(layers_to_transform=0, target_modules=PROJECTIONS), "which `layers_to_transform`"),
        (edit_config(target_modules="("), "malformed"),
        (edit_config(target_modules=".*_proj|lm_head", init_lora_weights=False), "no weights for lm_head"),
        (
            edit_tensors(lambda tensors, name: tensors.update({name[17:]: tensors[name] + 1})),
            "stored twice",
        ),
        (edit_config(r=5), "another base model"),
        (edit_config(alpha_pattern={"(": 1}), "`alpha_pattern`"),
        (edit_config(lora_alpha="8"), "`lora_alpha`"),
        (edit_tensors(lambda tensors, name: tensors.pop(name)), "are None and"),
        (edit_tensors(lambda tensors, name: tensors[name].fill_(torch.nan)), "NaN"),
        (
            edit_tensors(lambda tensors, _: tensors.update({"embed_tokens.lora_embedding_A": torch.ones(1)})),
            "lora_embedding_A",
        ),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"version https://"), "damaged"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "not a folder with"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, shelf, tmp_path, damage, message):
    damage(Path(save_adapter(llama, tmp_path)))
    with pytest.raises(ValidationError, match=message):
        shelf.add(AdapterFiles.read(tmp_path))


def test_a_rank_above_the_slots_names_the_flag(llama, folders, shelf):
    with pytest.raises(ValidationError, match="rank is 9, and --max-lora-rank is 8"):
        shelf.add(AdapterFiles.read(Path(folders["patterns"])))
    with pytest.raises(StartupError, match="patterns has rank 9: raise --max-lora-rank"):
        open_with_adapters(llama, lora_adapters=listed(folders), max_lora_rank=8)


def test_a_config_saved_on_windows_reads_the_same(llama, shelf, tmp_path):
    path = Path(save_adapter(llama, tmp_path), "adapter_config.json")
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert shelf.add(AdapterFiles.read(tmp_path))


HEAD = "base_model.model.lm_head.base_layer.weight"


def test_a_stored_head_that_differs_from_the_bases_is_refused_on_every_way_in(llama, shelf, tmp_path):
    folder = save_adapter(llama, tmp_path, target_modules=["lm_head", "q_proj"])
    edit_tensors(lambda tensors, _: tensors[HEAD][7].add_(0.001))(tmp_path)
    message = r"lm_head\.base_layer\.weight differs"
    with pytest.raises(ValidationError, match=message):
        shelf.add(AdapterFiles.read(tmp_path))
    with pytest.raises(StartupError, match=message):
        open_with_adapters(llama, lora_adapters=(folder,))
    with pytest.raises(StartupError, match=message):
        open_engine(folder)


def test_a_head_adapter_that_peft_would_tie_to_the_embedding_is_refused(tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    assert_as(adapted(base, folder), ask(0, ""), run(open_engine(folder), ask(0, ""))[0])
    edit_config(ensure_weight_tying=True)(Path(folder))
    with pytest.raises(StartupError, match="`ensure_weight_tying`"):
        open_engine(folder)


def test_copies_of_the_bases_own_weights_are_accepted_in_16_bits_too(llama, shelf, tmp_path):
    save_adapter(llama, tmp_path, target_modules=["lm_head"])
    table = load_file(f"{llama}/model.safetensors")["model.embed_tokens.weight"]
    name = "base_model.model.model.embed_tokens.weight"
    edit_tensors(lambda tensors, _: tensors.update({HEAD: tensors[HEAD].bfloat16(), name: table}))(tmp_path)
    assert shelf.add(AdapterFiles.read(tmp_path))
    edit_tensors(lambda tensors, _: tensors.update({name: torch.cat([table, table[:2]])}))(tmp_path)
    with pytest.raises(ValidationError, match=r"embed_tokens\.weight differs"):
        shelf.add(AdapterFiles.read(tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"layers_to_transform": 0, "layers_pattern": "layers", "target_modules": ["q_proj"]},
        {"layers_to_transform": [1], "target_modules": ["up_proj"], "init_lora_weights": False},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["gate_proj"], "init_lora_weights": False},
    ],
    ids=str,
)
def test_layers_are_selected_as_peft_selects_them(llama, shelf, tmp_path, options):
    assert shelf.add(AdapterFiles.read(Path(save_adapter(llama, tmp_path, **options))))


def test_patterns_of_an_adapter_for_the_bare_model_match_its_own_names(llama, tmp_path):
    whole = save_adapter(
        llama, tmp_path / "whole", size=0.1, alpha_pattern={"^model.layers.0.mlp.up_proj": 64}
    )
    bare = Path(shutil.copytree(whole, tmp_path / "bare"))
    tensors = load_file(path := bare / "adapter_model.safetensors")
    save_file({name.replace("model.layers", "layers"): each for name, each in tensors.items()}, path)
    edit_config(alpha_pattern={"^layers.0.mlp.up_proj": 64}, target_modules="all-linear")(bare)
    assert_as(adapted(llama, whole), ask(0, ""), run(open_engine(str(bare)), ask(0, ""))[0])


def test_an_adapted_head_is_replayed_in_an_engine_for_one_request(llama, folders):
    settings = {"lora_adapters": listed(folders), "execution": "graphs", "max_batch_size": 1}
    engine, versions = open_with_adapters(llama, **settings)
    for name, folder in folders.items():
        [outputs] = run(engine, request := ask(0, versions[name]))
        assert_as(adapted(llama, folder), request, outputs, 1e-3)
