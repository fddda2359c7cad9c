"""Small seeded checkpoints of real architectures, and engines over them."""

from zlib import crc32

import torch
import transformers

from references import GPT2, reference
from tgi_protocol.config import Config
from tgi_server.assembly import build_engine, draw_up
from tgi_server.startup import assemble

VOCABULARY = 301
_SIZES = {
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


def save_model(folder, family="llama", shard_size="1GB", **overrides):
    config = transformers.AutoConfig.for_model(
        family, **(_GPT2_SIZES if family == "gpt2" else _SIZES) | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # The stock start, with zero biases and unit norms, would hide a weight that went astray.
        for name, parameter in model.named_parameters():
            # By name, so that a snapshot outlives a change in how transformers draws or orders them.
            noise = torch.randn(
                parameter.shape, generator=torch.Generator().manual_seed(crc32(name.encode()))
            )
            parameter.copy_(bool((parameter == 1).all()) + 0.15 * noise)
    model.save_pretrained(folder, max_shard_size=shard_size)
    reference(GPT2).tokenizer.save_pretrained(folder)
    return str(folder)


def open_engine(model_id, steps_in_flight=1, **settings):
    blueprint = draw_up(Config(model_id=model_id, **_ENGINE_DEFAULTS | settings))
    blueprint.device.steps_in_flight = steps_in_flight
    return build_engine(blueprint)[0]


def open_equipped(model_id, **settings):
    """With its adapters and its trainer. Returns their versions too."""
    engine, info = assemble(Config(model_id=model_id, **_ENGINE_DEFAULTS | settings))
    return engine, info.adapters


def run(engine, *requests):
    """Each request's outputs."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for output in engine.step().outputs:
            outputs[output.request_id].append(output)
    return list(outputs.values())


def token_ids(outputs):
    return [output.token.id for output in outputs]


def random_prompt(length, seed):
    return tuple(
        torch.randint(3, VOCABULARY - 1, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    )
