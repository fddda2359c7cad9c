"""The families that are served, each with a small checkpoint in `save_model`'s terms.

docs/models.md has the table that `python testing/families.py` prints.
"""

from typing import NamedTuple

from model_configs import LLAMA_3_1_8B


class Family(NamedTuple):
    name: str
    model_type: str
    covers: str = ""
    config: dict = {}  # noqa: RUF012
    runner: str = "paged"
    needs_transformers_5: bool = False


_WINDOW = {"sliding_window": 21}
_TWO_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_LLAMA_4 = {"head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
}
_DELTA_NET = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_DELTA_ATTENTION = {"linear_head_dim": 16, "linear_num_heads": 2, "pad_token_id": 0}
_MAMBA = {
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "ssm_state_size": 16,
    "n_groups": 2,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA_3_ROPE = LLAMA_3_1_8B["rope_scaling"] | {"original_max_position_embeddings": 32}
_LONG_ROPE = {"type": "longrope", "short_factor": [1 + at / 4 for at in range(8)], "long_factor": [4.0] * 8}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 8, **_WINDOW}
_GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, **_WINDOW, **_TWO_TYPES}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _TWO_TYPES["layer_types"] * 2}

FAMILIES = (
    Family(
        "Llama 2", "llama", "linear RoPE scaling", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    ),
    Family("Llama 3", "llama", "its RoPE scaling", {"rope_scaling": _LLAMA_3_ROPE}),
    Family(
        "Llama 4",
        "llama4_text",
        "chunked attention, a temperature",
        _LLAMA_4 | {"attention_chunk_size": 27, "floor_scale": 20, "attn_scale": 0.5},
        needs_transformers_5=True,
    ),
    Family("Mistral", "mistral", "a sliding window", _WINDOW),
    Family(
        "Qwen 2",
        "qwen2",
        "a window in some layers",
        {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW},
    ),
    Family("Qwen 3", "qwen3", "YaRN", {"head_dim": 16, "rope_scaling": _YARN}),
    Family("Gemma", "gemma", "", {"head_dim": 16}),
    Family(
        "Gemma 2",
        "gemma2",
        "windows, soft-capping",
        _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    ),
    Family(
        "Gemma 3",
        "gemma3_text",
        "windows, two kinds of RoPE",
        _GEMMA | _TWO_TYPES,
    ),
    Family(
        "Gemma 4",
        "gemma4_text",
        "heads that differ by layer",
        _GEMMA_4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        needs_transformers_5=True,
    ),
    Family(
        "Gemma 4 E",
        "gemma4_text",
        "KV shared between layers, embeddings for each layer",
        _GEMMA_4 | _SHARED_KV | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 301},
        needs_transformers_5=True,
    ),
    Family(
        "Phi-3",
        "phi3",
        "LongRoPE",
        {"pad_token_id": 0, "original_max_position_embeddings": 128, "rope_scaling": _LONG_ROPE},
    ),
    Family(
        "Granite SWA",
        "granite_swa",
        "attention sinks, windows",
        _WINDOW | _TWO_TYPES | {"attention_multiplier": 0.3},
        needs_transformers_5=True,
    ),
    Family("GPT-2", "gpt2"),
    Family("OPT", "opt", "a narrower embedding", {"ffn_dim": 104, "word_embed_proj_dim": 48}),
    Family("GPT-NeoX", "gpt_neox", "partial RoPE"),
    Family("Falcon", "falcon", "one key for all heads", needs_transformers_5=True),
    Family(
        "Falcon 40B",
        "falcon",
        "grouped keys",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        needs_transformers_5=True,
    ),
    Family("StarCoder 2", "starcoder2", "a sliding window", _WINDOW),
    Family(
        "Mixtral",
        "mixtral",
        "dynamic RoPE",
        {"num_local_experts": 4, "head_dim": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    Family(
        "Qwen 2 MoE",
        "qwen2_moe",
        "a shared expert",
        _QWEN_MOE | {"shared_expert_intermediate_size": 32},
        needs_transformers_5=True,
    ),
    Family("Qwen 3 MoE", "qwen3_moe", "", _QWEN_MOE),
    Family(
        "DeepSeek 2",
        "deepseek_v2",
        "latent attention, groups of experts",
        _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        needs_transformers_5=True,
    ),
    Family(
        "DeepSeek 3",
        "deepseek_v3",
        "the same, and a router's bias",
        _DEEPSEEK | {"q_lora_rank": 24, "rope_scaling": _YARN},
        needs_transformers_5=True,
    ),
    Family(
        "GLM-4.7-Flash",
        "glm4_moe_lite",
        "latent attention",
        _DEEPSEEK | {"q_lora_rank": 24, "qk_nope_head_dim": 16, "v_head_dim": 32},
        needs_transformers_5=True,
    ),
    Family(
        "gpt-oss",
        "gpt_oss",
        "attention sinks, experts with biases",
        _WINDOW | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
        needs_transformers_5=True,
    ),
    Family(
        "Qwen 3.5",
        "qwen3_5_text",
        "a gated delta net",
        _DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]},
        needs_transformers_5=True,
    ),
    Family(
        "Nemotron-H",
        "nemotron_h",
        "Mamba 2, experts without a gate",
        _MAMBA | {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3},
        needs_transformers_5=True,
    ),
    Family(
        "LFM2",
        "lfm2",
        "short convolutions",
        {"layer_types": ["conv", "full_attention"]},
        needs_transformers_5=True,
    ),
    Family(
        "Jamba",
        "jamba",
        "Mamba 1",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 8},
        needs_transformers_5=True,
    ),
    Family(
        "Kimi Linear",
        "kimi_linear",
        "a delta rule with a decay for each channel",
        _DEEPSEEK | _DELTA_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
        needs_transformers_5=True,
    ),
    Family(
        "DeepSeek 3.2",
        "deepseek_v32",
        "sparse attention, within its budget",
        _DEEPSEEK | {"q_lora_rank": 16, "index_topk": 128, "index_n_heads": 2, "index_head_dim": 32},
        needs_transformers_5=True,
    ),
    Family("Bloom", "bloom", "ALiBi", needs_transformers_5=True),
    Family("MPT", "mpt", "ALiBi", {"max_seq_len": 256}, needs_transformers_5=True),
    Family(
        "Falcon RW",
        "falcon",
        "ALiBi",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
        runner="dense",
        needs_transformers_5=True,
    ),
    Family("GPT-J", "gptj", "", {"rotary_dim": 8}, needs_transformers_5=True),
    Family("CodeGen", "codegen", "", {"rotary_dim": 8}, needs_transformers_5=True),
)
BY_NAME = {family.name: family for family in FAMILIES}

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_GEMMA_4_TOWER = {
    **{key: value for key, value in _TOWER.items() if key != "image_size"},
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 256,
    "standardize": True,
}
_QWEN_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "out_hidden_size": 64,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
}
_QWEN_3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
_M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_QWEN_3_5 = _DELTA_NET | {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _M_ROPE["rope_parameters"]
    | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
VISION_FAMILIES = (
    Family(
        "LLaVA-NeXT",
        "llava_next",
        "images",
        {
            "vision_config": {"model_type": "clip_vision_model", **_TOWER},
            "image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [32, 96]],
        },
    ),
    Family("SmolVLM", "idefics3", "images", {"vision_config": _TOWER, "scale_factor": 2}),
    Family(
        "Gemma 3 with images",
        "gemma3",
        "images whose tokens see each other",
        {
            "vision_config": {**_TOWER, "image_size": 48, "patch_size": 4, "vision_use_head": False},
            "text_config": _GEMMA | _TWO_TYPES,
            "mm_tokens_per_image": 36,
        },
        needs_transformers_5=True,
    ),
    Family(
        "Gemma 4 with images",
        "gemma4",
        "the same, in the layers with a window",
        {
            "vision_config": _GEMMA_4_TOWER,
            "text_config": _GEMMA_4
            | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        },
        needs_transformers_5=True,
    ),
    Family(
        "Mistral 3",
        "mistral3",
        "images",
        {
            "vision_config": {
                "model_type": "pixtral",
                **_TOWER,
                "image_size": 96,
                "patch_size": 4,
                "head_dim": 16,
            }
        },
        needs_transformers_5=True,
    ),
    Family(
        "Qwen2.5-VL",
        "qwen2_5_vl",
        "images, M-RoPE",
        {
            "vision_config": {**_QWEN_TOWER, "window_size": 24, "fullatt_block_indexes": [1]},
            "text_config": _M_ROPE,
        },
        needs_transformers_5=True,
    ),
    Family(
        "Qwen3-VL",
        "qwen3_vl",
        "images, M-RoPE, deepstack",
        {"vision_config": _QWEN_3_TOWER, "text_config": {**_M_ROPE, "head_dim": 16, "num_hidden_layers": 4}},
        needs_transformers_5=True,
    ),
    Family(
        "Qwen3-VL MoE",
        "qwen3_vl_moe",
        "the same, and experts",
        {
            "vision_config": _QWEN_3_TOWER,
            "text_config": {**_M_ROPE, **_QWEN_MOE, "head_dim": 16, "num_hidden_layers": 4},
        },
        needs_transformers_5=True,
    ),
    Family(
        "Qwen 3.5 with images",
        "qwen3_5",
        "images, M-RoPE, a gated delta net",
        {"vision_config": {**_QWEN_TOWER, "num_position_embeddings": 36}, "text_config": _QWEN_3_5},
        needs_transformers_5=True,
    ),
    Family(
        "Qwen 3.5 MoE with images",
        "qwen3_5_moe",
        "the same, and experts",
        {
            "vision_config": {**_QWEN_TOWER, "num_position_embeddings": 36},
            "text_config": {**_QWEN_3_5, **_QWEN_MOE, "shared_expert_intermediate_size": 32},
        },
        needs_transformers_5=True,
    ),
)


def table():
    rows = ["| Family | `model_type` | Runner | Tested with | Needs transformers |", "|---|---|---|---|---|"]
    for each in (*FAMILIES, *VISION_FAMILIES):
        runner, release = (
            "fallback" if each.runner == "dense" else each.runner,
            "5" * each.needs_transformers_5,
        )
        rows.append(
            f"| {each.name} | `{each.model_type}` | {runner} | {each.covers} | {release} |".replace("  ", " ")
        )
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
