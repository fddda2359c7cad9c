"""Small seeded checkpoints of real architectures, and engines over them."""

import copy
import functools
import json
from zlib import crc32

import pytest
import tokenizers
import torch
import transformers

from references import GPT2, Reference
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.messages import Request

VOCABULARY = 301
_BYTE_TOKENS = 256
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GPT2_SIZES = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
_ENGINE_DEFAULTS = {
    "execution": "eager",
    "warmup": "off",
    "max_total_tokens": 128,
    "max_batch_prefill_tokens": 40,
    "max_batch_total_tokens": 512,
}


def save_model(folder, family="llama", shard_size="1GB", tokenizer=None, **overrides):
    """The default tokenizer is cut from GPT-2's, which comes from the Hub."""
    config = transformers.AutoConfig.for_model(
        family, **(_GPT2_SIZES if family == "gpt2" else SIZES) | copy.deepcopy(overrides)
    )
    model = seeded(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or small_tokenizer(config.get_text_config().vocab_size)).save_pretrained(folder)
    return str(folder)


@functools.cache
def small_tokenizer(vocab_size):
    """Returns GPT-2's tokenizer cut to the model's vocabulary, since the whole one is slow to load."""
    whole = transformers.AutoTokenizer.from_pretrained(GPT2)
    if vocab_size >= len(whole):
        return whole
    bpe, size = json.loads(whole.backend_tokenizer.to_str())["model"], max(vocab_size, _BYTE_TOKENS)
    vocabulary = {token: index for token, index in bpe["vocab"].items() if index < size}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, list(map(tuple, bpe["merges"][: size - _BYTE_TOKENS])))
    )
    tokenizer.pre_tokenizer = whole.backend_tokenizer.pre_tokenizer
    tokenizer.decoder = whole.backend_tokenizer.decoder
    return transformers.GPT2TokenizerFast(tokenizer_object=tokenizer)


def save_family(folder, family, **overrides):
    if family.needs_transformers_5 and transformers.__version__.startswith("4."):
        pytest.skip(f"{family.name} needs transformers 5")
    return save_model(folder, family.model_type, **family.config | overrides)


def seeded(model):
    with torch.no_grad():
        done = []  # a tied one is listed twice
        # The stock start, with zero biases and unit norms, would hide a weight that went astray.
        for name, parameter in model.state_dict(keep_vars=True).items():
            if any(parameter is other for other in done):
                continue
            done.append(parameter)
            # By name, so that a snapshot outlives a change in how transformers draws or orders them.
            noise = torch.randn(
                parameter.shape, generator=torch.Generator().manual_seed(crc32(name.encode()))
            )
            parameter.copy_(bool((parameter == 1).all()) + 0.15 * noise)
    return model


def open_engine(model_id, steps_in_flight=1, **settings):
    engine_config = create_engine_config(
        Config.from_settings(model_id=model_id, **_ENGINE_DEFAULTS | settings)
    )
    engine_config.device.steps_in_flight = steps_in_flight or engine_config.device.steps_in_flight
    return create_engine(engine_config)


def open_with_adapters(model_id, **settings):
    """Returns an engine with the device's own step overlap, and the versions of its adapters by name."""
    engine = open_engine(model_id, None, **settings)
    return engine, engine.info.adapters


def run(engine, *requests):
    """Each request's outputs."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for output in engine.step().outputs:
            outputs[output.request_id].append(output)
    return list(outputs.values())


def greedy(number, length, new_tokens=30, **fields):
    fields.setdefault("prompt_ids", random_prompt(length, number))
    return Request(id=number, max_new_tokens=new_tokens, ignore_eos=True, **fields)


def token_ids(outputs):
    return [output.token.id for output in outputs]


def random_prompt(length, seed):
    return tuple(
        torch.randint(3, VOCABULARY - 1, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    )


def check_batch_matches_transformers(engine, folder, tolerance=1e-3):
    requests = [greedy(n, length, score_prompt=True) for n, length in enumerate([1, 15, 16, 17, 41, 98])]
    stock = Reference(folder, attn_implementation="eager")
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        answer = token_ids(outputs)
        assert answer == stock.greedy_choices(request.prompt_ids, answer)
        scores = [*outputs[0].prompt_scores, *(output.token for output in outputs)]
        wanted = stock.logprobs([*request.prompt_ids, *answer])
        assert [score.logprob for score in scores] == pytest.approx(wanted, abs=tolerance)
