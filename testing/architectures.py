"""Shrinks any architecture's config to a small one that keeps each kind of its layers."""

import copy

import transformers
from transformers.models.auto import modeling_auto

from small_models import VOCABULARY

HIDDEN, HEADS, HEAD_DIM, WINDOW, EXPERTS = 64, 4, 16, 21, 8
_MIN_LAYERS, _MAX_LAYERS = 3, 12
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
# Each pair has the endings of some keys, and the most that their values may be. The first match counts.
_LIMITS = (
    (("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    # Selecting among equal keys is ambiguous, so these stay above the prompts' lengths.
    (("index_topk", "indexer_budget", "keep_window_size"), 256),
    (("shared_experts",), 1),
    (("per_tok", "per_token", "top_k", "topk", "top_k_experts", "moe_k"), 2),
    (("n_group", "n_groups", "expert_groups"), 2),
    (("topk_group", "limited_groups", "first_k_dense_replace", "dense_layers", "shared_layers"), 1),
    (("experts", "zero_expert_num"), EXPERTS),
    (("rope_head_dim", "nope_head_dim", "rotary_dim"), HEAD_DIM // 2),
    (("global_head_dim",), 2 * HEAD_DIM),
    (("head_dim", "kv_channels", "d_head", "head_size", "lora_rank", "state_size", "d_state"), HEAD_DIM),
    (("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "n_inner", "dff"), 48),
    (("hidden_size", "n_embd", "d_model", "embed_dim", "embedding_size", "proj_dim", "emb_dim"), HIDDEN),
    (("per_layer_input",), HEAD_DIM),
    (("sliding_window", "window_size", "attention_chunk_size", "floor_scale"), WINDOW),
    (("original_max_position_embeddings",), 256),
    (("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), 512),
    (("depth",), 2),
)
# Recurrent layers' sizes must agree with each other, and Mamba's heads fill twice the hidden size.
_EXACT = {
    "mamba_d_ssm": 2 * HIDDEN,
    "mamba_d_head": HEAD_DIM,
    "mamba_n_heads": 2 * HEADS,
    "mamba_num_heads": 2 * HEADS,
    "linear_num_key_heads": HEADS // 2,
    "linear_num_value_heads": HEADS,
}
# Some default configs leave these unset, although their models need them.
_IF_UNSET = {
    "num_key_value_heads": HEADS // 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [22, 22, 20]}}}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
_QWEN_4 = {f"indexer_{key}": value for key, value in _INDEXER.items()}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": VOCABULARY - 1, "IMGIMGAZ": VOCABULARY - 2}}
# What a default config lacks: a value that its model needs, or a second kind of layer among its first ones.
_DEFAULTS = {
    "bamba": {"attn_layer_indices": [1]},
    "bert-generation": {"is_decoder": True},
    "chameleon": _IMAGE_TOKENS,
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "emu3": _IMAGE_TOKENS,
    "gemma3n_text": {"activation_sparsity_pattern": [0.95] + [0.0] * 34},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "jamba": {"attn_layer_offset": 1},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "qwen4_exp": {"text_config": _QWEN_4},
    "qwen4_exp_text": _QWEN_4,
    "reformer": {"is_decoder": True, "attn_layers": ["local"] * 3},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}
_FEATURE_LAYERS = {"vision_feature_layer": [2, 1]}
_SMALL_VQGAN = {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1, 1]}
# Values that must agree with the shrunk ones, by the `model_type` of the config or the part that has them.
_AFTER_SHRINKING = {
    "apertus1p5_vision_tokenizer": _SMALL_VQGAN | {"codebook_size": 8},
    "apertus1p5": {"image_token_offset": VOCABULARY - 16, "audio_token_offset": VOCABULARY - 8},
    "bailing_hybrid": {"num_expert_group": 2},
    "chameleon_vqgan": _SMALL_VQGAN,
    "dots3_note_audio_encoder": {"adapter_input_size": HIDDEN},
    "dots3_note_vision_encoder": {"adapter_in_dim": HIDDEN},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "num_hidden_layers": 8,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
    },
    "emu3_vqgan": _SMALL_VQGAN,
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "glm5_next_text": {"qk_nope_head_dim": HEAD_DIM},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "janus_vqgan": _SMALL_VQGAN,
    "kolibri1_1": {"index_layers": [4]},
    "mamba2": {"num_heads": 2 * HEADS},
    "molmo2_adapter": _FEATURE_LAYERS,
    "molmo3_adapter": _FEATURE_LAYERS,
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "reformer": {"axial_pos_embds_dim": [HIDDEN // 2] * 2},
    "wavtokenizer_encoder": {"codebook_dim": HIDDEN, "codebook_size": 8},
    "xlstm": {"embedding_dim": HIDDEN, "num_blocks": _MIN_LAYERS},
    "zamba2": {
        "mamba_headdim": HIDDEN,
        "attention_hidden_size": 2 * HIDDEN,
        "attention_head_dim": 2 * HEAD_DIM,
        "hybrid_layer_ids": [6],
    },
}
_NEED_HEAD_DIM = ("hunyuan", "ministral")
_NEED_SECTIONS = ("glm4v", "glm_ocr", "glm_image", "paddleocr", "qwen2_vl", "qwen2_5_")


def shrunk(config):
    """Returns a small config of the same architecture."""
    return type(config).from_dict(_shrunk_values(config.to_dict()))


def default_config(model_type):
    """Returns the family's default config, as that of a causal model if the family has encoders too."""
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    values = ({"is_decoder": True} if is_encoder else {}) | copy.deepcopy(_DEFAULTS.get(model_type, {}))
    return transformers.AutoConfig.for_model(model_type, **values)


def _shrunk_values(values):
    values = {key: each for key, each in copy.deepcopy(values).items() if key != "quantization_config"}
    heads = next((values[key] for key in _HEAD_COUNTS if values.get(key)), None)
    head_dim = values.get("head_dim") or (isinstance(heads, int) and values.get("hidden_size", 0) // heads)
    _shorten_layers(values)
    small = {key: _shrunk_value(key, value, heads, head_dim) for key, value in values.items()}
    if values.get("qk_rope_head_dim") and values.get("head_dim") == values["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    family = values.get("model_type", "")
    unset = _IF_UNSET | ({"head_dim": HEAD_DIM} if family.startswith(_NEED_HEAD_DIM) else {})
    small |= {key: value for key, value in unset.items() if small.get(key, value) is None}
    if (
        family.startswith(_NEED_SECTIONS)
        and "vision" not in family
        and (rope := small.get("rope_parameters"))
    ):
        pairs = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
    return small | copy.deepcopy(_AFTER_SHRINKING.get(family, {}))


def _shrunk_value(key, value, heads, head_dim):
    if key in ("dtype", "torch_dtype"):
        return "float32"
    if key == "per_layer_config" and value:  # these layers' heads stay wider than the others'
        return {
            index: _shrunk_values(each) | ({"head_dim": 2 * HEAD_DIM} if "head_dim" in each else {})
            for index, each in value.items()
        }
    if isinstance(value, dict):
        if "model_type" in value or key.endswith("_config"):
            return _shrunk_values(value)
        return {name: _shrunk_value(str(name), each, heads, head_dim) for name, each in value.items()}
    if key == "mrope_section" and value and head_dim:
        total = sum(value) * HEAD_DIM // head_dim
        return [total - (len(value) - 1) * (total // len(value))] + [total // len(value)] * (len(value) - 1)
    if key in ("short_factor", "long_factor") and head_dim:
        return value[: len(value) * HEAD_DIM // head_dim]
    if isinstance(value, list):
        return [_shrunk_value(key, each, heads, head_dim) for each in value]
    if type(value) is not int:
        return value
    if key.endswith(("token_id", "token_index")):
        return value if value < 3 else VOCABULARY - 1
    if key in _EXACT:
        return _EXACT[key]
    if key.endswith(("heads", "n_head", "heads_per_layer")):
        return HEADS if value == heads else min(value, HEADS // 2)
    return min([value, *[most for endings, most in _LIMITS if key.endswith(endings)][:1]])


def _shorten_layers(values):
    """Keeps the first layers, up to the one with which every list by layer has had each of its values."""
    keys = [key for key in _LAYER_COUNTS if isinstance(values.get(key), int)]
    if not keys:
        return
    count = values[keys[0]]
    lists = [key for key, each in values.items() if isinstance(each, list) and len(each) == count]
    firsts = [values[key].index(each) + 1 for key in lists for each in values[key]]
    kept = min(max([_MIN_LAYERS, *firsts]) + bool(values.get("num_kv_shared_layers")), _MAX_LAYERS, count)
    values.update({key: values[key][:kept] for key in lists} | dict.fromkeys(keys, kept))
    if by_layer := values.get("per_layer_config"):
        values["per_layer_config"] = {index: each for index, each in by_layer.items() if int(index) < kept}
