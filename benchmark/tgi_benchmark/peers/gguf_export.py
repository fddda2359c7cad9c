"""Writes a SmolLM2 checkpoint as GGUF, so that llama.cpp runs the same weights."""

import json
from pathlib import Path

import gguf

from tgi_benchmark.errors import BenchmarkError
from tgi_server.config.config import Config
from tgi_server.model.checkpoint import Checkpoint


def export(model_id: str, path: Path, kind: str) -> None:
    checkpoint = Checkpoint(Config.from_settings(model_id=model_id))
    config, tokenizer = checkpoint.model_config, checkpoint.tokenizer()
    rope = getattr(config, "rope_parameters", None) or {"rope_theta": getattr(config, "rope_theta", None)}
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    is_plain = rope.get("rope_type", "default") == "default" and not getattr(config, "attention_bias", False)
    if not (config.model_type == "llama" and is_plain and len(model["vocab"]) == config.vocab_size):
        raise BenchmarkError("Only a model like SmolLM2 can be converted: leave out --llama-server.")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(config.hidden_size // heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    vocabulary = sorted(model["vocab"], key=model["vocab"].get)
    special, types = {str(token) for token in tokenizer.added_tokens_decoder.values()}, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([types.CONTROL if token in special else types.NORMAL for token in vocabulary])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    weights, names = (
        checkpoint.weights(),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
    )
    assert weights is not None
    for name in weights:
        tensor = weights.read(name)
        # llama.cpp's RoPE rotates adjacent pairs, whereas transformers' rotates the two halves of a head.
        if groups := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            tensor = tensor.unflatten(0, (groups, 2, -1)).transpose(1, 2).flatten(0, 2)
        dtype = gguf.GGMLQuantizationType[kind.upper() if tensor.ndim == 2 else "F32"]
        # llama.cpp's own quantizer also keeps more bits in the head, which may be the embedding.
        if kind == "q4_0" and tensor.ndim == 2 and ".layers." not in name:
            dtype = gguf.GGMLQuantizationType.Q8_0
        data = gguf.quants.quantize(tensor.float().numpy(), dtype)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
