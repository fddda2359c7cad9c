"""Seeded drafts in their published layouts, each with a plain reference that uses no cache.

A reference is called with the known tokens and the draft tokens so far, and returns the next token's logits.
"""

import functools
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from small_models import SIZES, VOCABULARY, save_model

WIDTH = SIZES["hidden_size"]
# The tokens that an EAGLE-3 head can predict.
HEAD_TOKENS = torch.arange(0, VOCABULARY, 2)
MTP_LAYOUTS = {
    "deepseek": ("model.layers.2.", "model.layers.2.", "enorm hnorm eh_proj shared_head.norm"),
    "qwen": ("mtp.", "mtp.layers.0.", "pre_fc_norm_embedding pre_fc_norm_hidden fc norm"),
    "mimo": ("model.mtp_layers.0.",) * 2 + ("token_layernorm hidden_layernorm input_proj final_layernorm",),
}


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def _random(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": (len(shape) == 1) + 0.15 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }


def _rms_norm(values, weight):
    return weight * values / (values.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def _edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def small_model_reference(folder):
    model = _load(folder)

    def logits(known, drafts):
        own = model(torch.tensor([[*known, *drafts]])).logits[0, -1, :VOCABULARY]
        return functional.pad(own, (0, VOCABULARY - len(own)), value=-torch.inf)

    return logits


def _head_reference(features_of, run_layer, to_logits):
    """Each position pairs a feature with the next token. A draft token is paired with the head's output."""

    @functools.cache
    def features(known, drafts):
        """Returns the target's features, followed by the head's for each token that it has read."""
        before = features(known, drafts[:-1]) if drafts else features_of(torch.tensor([known[:-1]]))
        return torch.cat([before, run_layer(torch.tensor([*known[1:], *drafts]), before)[-1:]])

    return lambda known, drafts: to_logits(features(tuple(known), tuple(drafts))[-1])


def save_eagle3(folder, target_folder, layout):
    """Writes a head for a target of 6 layers, as its authors do ("original") or as `speculators` does."""
    is_original, heads, kv_heads, head_dim, inner = layout == "original", 4, 2, 16, 96
    layer, feature_layers = ("midlayer", (2, 3, 3)) if is_original else ("layers.0", (0, 2, 5))
    shapes = {
        "fc": (WIDTH, 3 * WIDTH),
        "norm": (WIDTH,),
        "lm_head": (len(HEAD_TOKENS), WIDTH),
        **({} if is_original else {"embed_tokens": (VOCABULARY, WIDTH), "input_norm": (3 * WIDTH,)}),
        **{f"{layer}.{name}": (WIDTH,) for name in ("hidden_norm", "input_layernorm")},
        f"{layer}.self_attn.q_proj": (heads * head_dim, 2 * WIDTH),
        **{f"{layer}.self_attn.{name}_proj": (kv_heads * head_dim, 2 * WIDTH) for name in "kv"},
        f"{layer}.self_attn.o_proj": (WIDTH, heads * head_dim),
        f"{layer}.post_attention_layernorm": (WIDTH,),
        **{f"{layer}.mlp.{name}_proj": (inner, WIDTH) for name in ("gate", "up")},
        f"{layer}.mlp.down_proj": (WIDTH, inner),
    }
    tensors = _random(shapes) | {
        "d2t": HEAD_TOKENS - torch.arange(len(HEAD_TOKENS)),
        "t2d": torch.isin(torch.arange(VOCABULARY), HEAD_TOKENS),
    }
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": inner}
    config |= {"rms_norm_eps": 1e-6, "rope_theta": 500.0, "max_position_embeddings": 32}
    (folder := Path(folder)).mkdir(exist_ok=True)
    if is_original:
        config |= {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(HEAD_TOKENS)}
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        config = {
            "architectures": ["Eagle3Speculator"],
            "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
            "speculators_model_type": "eagle3",
            "draft_vocab_size": len(HEAD_TOKENS),
            "eagle_aux_hidden_state_layer_ids": feature_layers,
            "norm_before_fc": True,
            "norm_before_residual": True,
            "target_hidden_size": None,
            "transformer_layer_config": config,
        }
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    target = _load(target_folder)
    weights = {name.removeprefix(f"{layer}.").removesuffix(".weight"): each for name, each in tensors.items()}
    embedding = weights.get("embed_tokens", target.get_input_embeddings().weight)

    def features_of(token_ids):
        states = target(token_ids, output_hidden_states=True).hidden_states
        joined = torch.cat([states[index][0] for index in feature_layers], -1)
        return (joined if is_original else _rms_norm(joined, weights["input_norm"])) @ weights["fc"].T

    def rotated(values):
        angles = torch.arange(values.shape[1])[:, None] * 500.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
        turned = torch.complex(*values.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def run_layer(token_ids, features):
        normed = _rms_norm(features, weights["hidden_norm"])
        both = torch.cat([_rms_norm(embedding[token_ids], weights["input_layernorm"]), normed], -1)
        query, key, value = (
            (both @ weights[f"self_attn.{name}_proj"].T).unflatten(1, (-1, head_dim)).transpose(0, 1)
            for name in "qkv"
        )
        attended = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        hidden = attended.transpose(0, 1).flatten(1) @ weights["self_attn.o_proj"].T
        hidden = hidden + (features if is_original else normed)
        inputs = _rms_norm(hidden, weights["post_attention_layernorm"])
        gated = functional.silu(inputs @ weights["mlp.gate_proj"].T) * (inputs @ weights["mlp.up_proj"].T)
        return hidden + gated @ weights["mlp.down_proj"].T

    def to_logits(output):
        logits = torch.full((VOCABULARY,), -torch.inf)
        logits[HEAD_TOKENS] = weights["lm_head"] @ _rms_norm(output, weights["norm"])
        return logits

    return _head_reference(features_of, run_layer, to_logits)


def save_with_mtp(folder, family, layout, **config):
    """Writes a model of two layers, and the third layer of a deeper one as its MTP layer."""
    folder, config = Path(folder), config | {"rms_norm_eps": 1e-6}
    target = _load(save_model(folder, family, **config))
    deeper_folder = Path(save_model(folder / "deeper", family, **config | {"num_hidden_layers": 3}))
    own, block, names = MTP_LAYOUTS[layout]
    shapes = (WIDTH,), (WIDTH,), (WIDTH, 2 * WIDTH), (WIDTH,)
    added = _random({own + name: shape for name, shape in zip(names.split(), shapes, strict=True)})
    embedding_norm, feature_norm, projection, final_norm = added.values()
    tensors = load_file(folder / "model.safetensors") | added
    for name, tensor in load_file(deeper_folder / "model.safetensors").items():
        if name.startswith("model.layers.2."):
            tensors[name.replace("model.layers.2.", block)] = tensor
    if layout == "deepseek":
        tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    count_key = "mtp_num_hidden_layers" if layout == "qwen" else "num_nextn_predict_layers"
    _edit_json(folder / "config.json", **{count_key: 1})

    body = _load(deeper_folder).model
    body.layers, body.norm.weight.data = body.layers[2:], final_norm
    shutil.rmtree(deeper_folder)

    def run_layer(token_ids, features):
        embeddings = target.get_input_embeddings()(token_ids)
        parts = [_rms_norm(embeddings, embedding_norm), _rms_norm(features, feature_norm)]
        inputs = torch.cat(parts[::-1] if layout == "mimo" else parts, -1) @ projection.T
        return body(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]

    return _head_reference(lambda ids: target.model(ids).last_hidden_state[0], run_layer, target.lm_head)
