"""Every pair of features is either refused by name, or serves a small model as transformers and PEFT do."""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import feature_pairs
import vision_models
from families import BY_NAME, VISION_FAMILIES
from feature_pairs import allowed_pairs, covering_array, rank_count, settings_of
from harness import launch, local_only
from peft_reference import save_adapter, train
from references import TEXT
from small_models import SIZES, save_model
from tgi_server import LLM, SamplingParams
from tgi_server.config import compatibility as matrix
from tgi_server.config.arguments import read_values
from tgi_server.config.compatibility import CONFLICTS, FEATURES
from tgi_server.config.config import flag_name
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.quantization.rounding import round_to_int4
from tgi_server.model import structure
from tgi_server.platforms.selection import DeviceOpener
from tgi_server.protocol.errors import ConfigError

pytestmark = local_only

NOT_RUN_HERE = {matrix.GAUDI, matrix.CUDA, matrix.FP8_WEIGHTS, matrix.QUANT_CONFIG, matrix.RAY}
SLOW = {
    *(matrix.TENSOR_PARALLEL, matrix.PIPELINE_PARALLEL, matrix.DATA_PARALLEL, matrix.DISAGGREGATED_PREFILL),
    *(matrix.FINE_TUNING, matrix.SHARED_PASSES, matrix.COMPILE, matrix.XLA),
}
# What each adds to the mean error of a log-probability. Without any of them, only rounding differs.
LOSSY = {
    matrix.FLOAT16: 0.004,
    matrix.INT8_WEIGHTS: 0.05,
    matrix.INT4_WEIGHTS: 0.05,  # the rounding of its inputs, since `Model` has rounded the weights already
    matrix.INT8_KV_CACHE: 0.02,
    matrix.FP8_KV_CACHE: 0.1,
}
ROUNDING = 1e-4

COMMON_SETTINGS = {
    "dtype": "float32",
    "warmup": "off",
    "disable_grammar_support": True,  # which saves indexing the vocabulary for each engine
    "engine_stall_timeout": 600,  # without warmup, a first step may compile for long
    "block_size": 16,
    "max_total_tokens": 192,
    "max_batch_prefill_tokens": 48,
    "max_batch_total_tokens": 1024,
    "max_batch_size": 4,
}
NEW_TOKENS = 20
# With only these to choose from, an answer repeats itself, so that draft tokens are proposed and accepted.
LOGIT_BIAS = {262: 30.0, 290: 30.0, 318: 30.0}
# The vocabulary and the end token are those of GPT-2's tokenizer.
TEXT_CONFIG = {"vocab_size": 50257, "eos_token_id": 50256, "max_position_embeddings": 512}
HYBRID = BY_NAME["Qwen 3.5"]
CONFIGS = {each.model_type: each.config for each in (HYBRID, BY_NAME["Falcon RW"])}
WORDS = TEXT.split()
TEMPLATE = (
    "{% set content = messages[0].content %}user: {% if content is string %}{{ content }}{% else %}"
    "{% for part in content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}:"
)


def needs_forced_fallback(features):
    """No vision family needs the fallback runner by itself, so a patch in this process sends one there."""
    return matrix.IMAGES in features and matrix.FALLBACK_RUNNER in features


def can_share_an_engine(features):
    if needs_forced_fallback(features) and SLOW & {*features}:
        return False
    few_ranks = matrix.COMPILE in features or matrix.DEVICE_IDS in features
    return rank_count(features) <= (2 if few_ranks else 4)


def without(*groups):
    return [feature for feature in FEATURES if not any(feature in group for group in (NOT_RUN_HERE, *groups))]


# Pairs of quick features need no slow engine, and pairs of exact features need no loose tolerance.
ENGINES = covering_array(
    [without(SLOW, LOSSY), without(SLOW), without(LOSSY), without()], can_share_an_engine
)


def name_of(features):
    return "+".join(
        feature.name.removeprefix("the ").removeprefix("a ").replace(" ", "_") for feature in features
    )


class Prompt(NamedTuple):
    text: str
    image_seed: int | None
    adapter: str | None

    @property
    def image(self):
        return None if self.image_seed is None else vision_models.picture(32, 32, self.image_seed)

    @property
    def messages(self):
        parts = [{"type": "text", "text": self.text}]
        if self.image is not None:
            parts.insert(0, {"type": "image_url", "image_url": {"url": vision_models.data_url(self.image)}})
        return [{"role": "user", "content": parts}]

    @property
    def templated(self):
        return f"user: {'' if self.image is None else '<image>'}{self.text}:"


def round_weights_to_int4(path):
    """Rounds each matrix a few times, so that the engine's own rounding then changes it very little."""
    tensors = load_file(path)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        for _ in range(3):
            tensors[name] = round_to_int4(tensors[name], 32).dequantize().contiguous()
    save_file(tensors, path, {"format": "pt"})


class Model:
    """A seeded checkpoint and a LoRA adapter for it, with transformers as the reference."""

    def __init__(self, root, family, has_vision, in_int4):
        self._has_vision = has_vision
        self.text_folder = save_model(root / "text", family, **TEXT_CONFIG | CONFIGS.get(family, {}))
        self.folder = self.text_folder
        if has_vision:
            with mock.patch.object(vision_models, "SIZES", SIZES | TEXT_CONFIG):
                self.folder = vision_models.save_vision_model(root / "vision", VISION_FAMILIES[0])
            self._load_with_text_model()[1].save_pretrained(self.text_folder)
        if in_int4:
            for folder in {self.folder, self.text_folder}:
                round_weights_to_int4(Path(folder, "model.safetensors"))
        self.adapter = save_adapter(self.text_folder, root / "adapter", size=0.1)
        Path(self.folder, "chat_template.jinja").write_text(TEMPLATE)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        self._encode = (
            transformers.AutoProcessor.from_pretrained(self.folder) if has_vision else self.tokenizer
        )
        self._stock = functools.cache(self._load)

    def _load_with_text_model(self):
        """Returns the whole model, and a causal model on the same layers, by whose names an adapter goes."""
        if not self._has_vision:
            return [transformers.AutoModelForCausalLM.from_pretrained(self.folder)] * 2
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder)
        text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
        setattr(text_model, text_model.base_model_prefix, model.model.language_model)
        text_model.lm_head = model.lm_head
        return model, text_model

    def _load(self, adapter):
        model, text_model = self._load_with_text_model()
        if adapter is not None:
            peft.PeftModel.from_pretrained(text_model, adapter)  # it changes the layers in place
        return model.float().eval()

    def error(self, prompt, answer, adapter):
        """Returns how far the answer's log-probabilities are from the reference's greedy ones, on average."""
        images = {} if prompt.image is None else {"images": [prompt.image]}
        inputs = dict(self._encode(text=[prompt.templated], return_tensors="pt", **images))
        token_ids, logprobs = map(torch.tensor, zip(*answer, strict=True))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], token_ids[None, :-1]], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        with torch.no_grad():
            logits = self._stock(adapter)(**inputs, logits_to_keep=len(answer)).logits[0, -len(answer) :]
        logits[:, list(LOGIT_BIAS)] += torch.tensor(list(LOGIT_BIAS.values()))
        table = logits.log_softmax(-1)
        chosen = table.gather(1, token_ids[:, None])[:, 0]
        return ((logprobs - chosen).abs() + (table.amax(-1) - chosen)).mean().item()


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    @functools.cache
    def build(family, has_vision, in_int4):
        return Model(tmp_path_factory.mktemp("model"), family, has_vision, in_int4)

    def choose(features):
        has_vision = matrix.IMAGES in features
        family = "falcon" if matrix.FALLBACK_RUNNER in features and not has_vision else "llama"
        if matrix.RECURRENT_LAYERS in features:
            family = HYBRID.model_type
        return build(family, has_vision, matrix.INT4_WEIGHTS in features)

    return choose


def settings_for(features, model, folder):
    settings = COMMON_SETTINGS | settings_of(features)
    if matrix.LORA in features or matrix.FINE_TUNING in features:
        settings["lora_adapters"] = (f"tuned={model.adapter}",)
    if "draft_model" in settings:
        settings["draft_model"] = model.text_folder
    if "adapter_dir" in settings:
        settings |= {"adapter_dir": str(folder), "max_training_tokens": 32}
    return settings


@contextlib.contextmanager
def open_library(model, settings):
    def generate(prompts):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS, "logit_bias": LOGIT_BIAS, "logprobs": 0}
        params = [SamplingParams(adapter_id=prompt.adapter, **options) for prompt in prompts]
        results = llm.chat([prompt.messages for prompt in prompts], params, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        assert [output.error for output in outputs] == [None] * len(prompts)
        return [
            [(token_id, row[token_id]) for token_id, row in zip(each.token_ids, each.logprobs, strict=True)]
            for each in outputs
        ]

    # Choosing processors sets OMP_NUM_THREADS, which the servers of later tests would inherit.
    with mock.patch.dict(os.environ), LLM(model.folder, **settings) as llm:
        yield llm, generate


@contextlib.contextmanager
def open_server(model, settings):
    def generate_one(prompt):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS, "logit_bias": LOGIT_BIAS, "logprobs": True}
        body = {"model": prompt.adapter or model.folder, "messages": prompt.messages, **options}
        reply = server.http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 200, reply.text
        tokens = reply.json()["choices"][0]["logprobs"]["content"]
        return [(*model.tokenizer.encode(token["token"]), token["logprob"]) for token in tokens]

    flags = [
        f"{flag_name(name)}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in settings.items()
    ]
    with launch(model.folder, *flags) as server, ThreadPoolExecutor(4) as pool:
        yield server, lambda prompts: list(pool.map(generate_one, prompts))


def prompts_for(features):
    """They share a prefix of several blocks, which another adapter or another image must not reuse."""
    adapter = "tuned" if matrix.LORA in features else None
    first, second = (0, 1) if matrix.IMAGES in features else (None, None)
    prefix = " ".join(WORDS[:50])
    return [
        Prompt(f"{prefix} Who?", first, None),
        Prompt(f"{prefix} Where was it?", first, adapter),
        Prompt(f"{prefix} When?", second, None),
        Prompt("Hello", None, adapter),
    ]


def check_answers(model, prompts, answers, tolerance):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == NEW_TOKENS
        assert model.error(prompt, answer, prompt.adapter and model.adapter) < tolerance, prompt
    if from_base := [
        model.error(*each, None) for each in zip(prompts, answers, strict=True) if each[0].adapter
    ]:
        assert max(from_base) > tolerance, "the tolerance would hide a lost adapter"


@contextlib.contextmanager
def fine_tuning_job(server, model, tolerance):
    """Starts a job. After the block, it checks the job's losses against those of PEFT."""
    records = [
        {"prompt": " ".join(WORDS[at : at + 6]), "completion": " " + " ".join(WORDS[at + 6 : at + 12])}
        for at in range(0, 24, 6)
    ]
    files = {"file": ("data.jsonl", "\n".join(map(json.dumps, records)).encode())}
    upload = server.http.post("/v1/files", files=files, data={"purpose": "fine-tune"})
    # The rate is high enough that the later losses depend on the gradients.
    settings = {"n_epochs": 1, "batch_size": 1, "shuffle": False, "learning_rate": 0.01}
    body = {"model": "tuned", "training_file": upload.json()["id"], "hyperparameters": settings}
    created = server.http.post("/v1/fine_tuning/jobs", json=body)
    assert created.status_code == 200, created.text
    route = f"/v1/fine_tuning/jobs/{created.json()['id']}"
    yield
    server.wait_until(lambda: server.http.get(route).json()["finished_at"])
    assert server.http.get(route).json()["status"] == "succeeded", server.log()
    events = server.http.get(f"{route}/events").json()["data"][::-1]
    encode, end = model.tokenizer.encode, [model.tokenizer.eos_token_id]
    pairs = [(encode(record["prompt"]), encode(record["completion"]) + end) for record in records]
    batches = [[(prompt + rest, [-100] * len(prompt) + rest)] for prompt, rest in pairs]
    expected, _, _ = train(model.text_folder, model.adapter, batches, lr=0.01)
    losses = [event["data"]["train_loss"] for event in events if event["type"] == "metrics"]
    assert losses == pytest.approx(expected, abs=10 * tolerance), server.log()


@pytest.mark.parametrize(
    "features",
    [
        pytest.param(row, id=name_of(row), marks=[pytest.mark.release] * bool(SLOW & {*row}))
        for row in ENGINES
    ],
)
def test_allowed_features_serve_together(features, model_for, tmp_path, caplog):
    if matrix.XLA in features and not importlib.util.find_spec("torchax"):
        pytest.skip("needs the xla extra")
    if matrix.DEVICE_IDS in features and len(os.sched_getaffinity(0)) < rank_count(features):
        pytest.skip("needs a processor for each rank")
    model, prompts = model_for(features), prompts_for(features)
    tolerance = ROUNDING + sum(LOSSY.get(feature, 0) for feature in features)
    # Only a server takes jobs, and torchax changes torch for its whole process.
    needs_server = matrix.FINE_TUNING in features or matrix.XLA in features
    with contextlib.ExitStack() as stack:
        if needs_forced_fallback(features):
            stack.enter_context(mock.patch.object(structure, "PagedProbe", side_effect=NotImplementedError))
        open_engine = open_server if needs_server else open_library
        engine, generate = stack.enter_context(open_engine(model, settings_for(features, model, tmp_path)))
        if not needs_server:
            assert (engine.plan["runner"] != "paged") == (matrix.FALLBACK_RUNNER in features)
        if matrix.FINE_TUNING in features:
            stack.enter_context(fine_tuning_job(engine, model, tolerance))
        # The first prompt goes alone, so that the batch after it finds its prefix in the cache.
        for batch in (prompts[:1], prompts):
            check_answers(model, batch, generate(batch), tolerance)
        # The answers would be right even if no step of the draft model worked.
        assert "draft model failed" not in (engine.log() if needs_server else caplog.text)


def test_the_engines_cover_every_allowed_pair_that_can_run_here():
    served = {pair for row in ENGINES for pair in itertools.combinations(row, 2)}
    assert [name_of(pair) for pair in allowed_pairs(without()) if pair not in served] == []


def features_in(conflict):
    return tuple(filter(None, (conflict.first, conflict.second, conflict.only_on)))


@pytest.mark.parametrize("conflict", CONFLICTS, ids=lambda conflict: name_of(features_in(conflict)))
def test_a_conflict_is_refused_by_name_before_any_weights_are_read(conflict, model_for, tmp_path):
    features = features_in(conflict)
    model = model_for(features)
    shutil.copytree(model.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = settings_for(features, model, tmp_path) | {"model_id": tmp_path / "model"}
    # `plan` needs no card when it is told the memory. XLA is not loaded, as it would change this process.
    settings["device_memory"] = "96GiB"

    def plan():
        config = read_values(settings, {})
        create_engine_config(config, plan_only=True, rank_info=ParallelLayout.of(config).rank_infos(0)[0])

    no_xla = mock.patch(
        "tgi_server.platforms.selection._find_xla", return_value=DeviceOpener("xla", "", None)
    )
    with mock.patch.dict(os.environ), no_xla, pytest.raises(ConfigError) as refusal:
        plan()
    subject, _, rest = str(refusal.value).partition(" cannot be honoured ")
    assert subject in conflict.first.flags
    other, _, reason = rest.partition(": ")
    assert any(name in other for name in (conflict.second.name, *conflict.second.flags))
    assert reason.startswith(f"{conflict.reason}. {conflict.fix}.")


def test_every_feature_has_settings_that_turn_it_on():
    assert [feature.name for feature in FEATURES if feature not in feature_pairs.features_on([feature])] == []
    assert feature_pairs.features_on([]) == ()


def test_the_page_is_up_to_date():
    message = "run `python testing/feature_pairs.py`"
    assert feature_pairs.PAGE.read_text(encoding="utf-8") == feature_pairs.page(), message
