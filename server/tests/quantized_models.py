"""Small quantized checkpoints. Each is written from known codes, beside a copy with their values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import BY_NAME
from small_models import save_family, save_model

GROUP = 32


def pack_words(fields, bits, order=None):
    """Packs the last axis into 32-bit words, with Python integers so as to share no code with the reader."""
    count = 32 // bits
    rows = fields.reshape(-1, count).tolist()
    packed = [
        sum(row[at] << bits * position for position, at in enumerate(order or range(count))) % 2**32
        for row in rows
    ]
    return torch.from_numpy(np.array(packed, np.uint32).view(np.int32)).view(len(fields), -1)


def quantize_groups(weight, bits, groups):
    """Returns unsigned codes, each group's zero point and scale, and the dequantized weight."""
    outputs, count, generator = len(weight), int(groups.max()) + 1, torch.Generator().manual_seed(0)
    zeros = torch.randint(2**bits, (outputs, count), generator=generator)
    scales = ((1 + torch.rand(outputs, count, generator=generator)) * 0.3 / 2**bits).half()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, zero_offset, act_order=True, group_size=GROUP):
    def write(weight):
        # With act-order, layers that read one input need not share their order.
        generator = torch.Generator().manual_seed(len(weight))
        order = torch.randperm(weight.shape[1], generator=generator)
        groups = (order if act_order else order.sort().values) // (
            group_size if group_size > 0 else len(order)
        )
        codes, zeros, scales, dequantized = quantize_groups(weight, bits, groups)
        parts = {
            "qweight": pack_words(codes, bits).T,
            "qzeros": pack_words(zeros.T - zero_offset, bits),
            "scales": scales.T,
        }
        return parts | {"g_idx": groups.int()}, dequantized

    settings = {
        "bits": bits,
        "group_size": group_size,
        "desc_act": act_order,
        "checkpoint_format": "gptq" if zero_offset else "gptq_v2",
    }
    return {"quant_method": "gptq", "method": "gptq", **settings}, write


def awq(weight):
    codes, zeros, scales, dequantized = quantize_groups(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack_words(codes.T, 4, order),
        "qzeros": pack_words(zeros.T, 4, order),
        "scales": scales.T,
    }, dequantized


def fp8_tensor(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.02)}, codes.float() * scale


def fp8_blocks(weight, height=48):
    """Uses blocks of 40 inputs, so that the last ones are partial."""
    scales = 0.002 + 0.002 * torch.rand(
        -(-len(weight) // height), -(-weight.shape[1] // 40), generator=torch.Generator().manual_seed(0)
    )
    spread = torch.kron(scales, torch.ones(height, 40))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def fp8_channels(weight):
    codes = (weight / (scales := weight.abs().amax(1, keepdim=True) / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def int8_channels(weight):
    codes = (
        (weight / (scales := (weight.abs().amax(1, keepdim=True) / 127).bfloat16())).round().clamp(-127, 127)
    )
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def compressed(layout, kind, inputs=None):
    weights = {"num_bits": 8, "type": kind, "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


FORMATS = {
    "int8": (compressed("int-quantized", "int"), int8_channels),
    "fp8 channels": (compressed("float-quantized", "float", {"dynamic": True}), fp8_channels),
    "fp8 weights only": (compressed("float-quantized", "float"), fp8_channels),
    "gptq 4": gptq(4, 1),
    "gptq 8": gptq(8, 1, act_order=False),
    "gptq channels": gptq(4, 1, act_order=False, group_size=-1),
    "gptq v2": gptq(2, 0),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True},
        awq,
    ),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_tensor),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [48, 40]}, fp8_blocks),
}


def set_quantization_config(folder, settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def quantize(folder, name, family="llama", **sizes):
    """Returns the folder of a quantized model, and that of the same model dequantized."""
    settings, write = FORMATS[name]
    if family in BY_NAME:
        plain = save_family(folder / "dequantized", BY_NAME[family], **sizes)
    else:
        plain = save_model(folder / "dequantized", family, **{"intermediate_size": 96} | sizes)
    orient = torch.t if family == "gpt2" else torch.clone

    def convert(key, weight):
        if weight.dim() != 2 or not (".layers." in key or ".h." in key) or key.endswith(".gate.weight"):
            return None
        parts, values = write(orient(weight))
        return {key.removesuffix("weight") + part: each for part, each in parts.items()}, orient(values)

    return rewrite(plain, folder / "stored", settings, convert), plain


def rewrite(plain, folder, settings, convert):
    """Copies a model. `convert` gives the tensors that replace one in the copy, and its new plain value."""
    shutil.copytree(plain, folder)
    values, stored = load_file(f"{plain}/model.safetensors"), {}
    for key, weight in values.items():
        parts, values[key] = convert(key, weight) or ({key: weight}, weight)
        stored |= parts
    for tensors, target in (values, plain), (stored, folder):
        tensors = {name: each.contiguous() for name, each in tensors.items()}
        save_file(tensors, f"{target}/model.safetensors", {"format": "pt"})
    set_quantization_config(folder, settings)
    return str(folder)


def quantize_experts(folder, name):
    return quantize(folder, name, "Qwen 3 MoE", moe_intermediate_size=64)


def mxfp4_model(folder, **sizes):
    """Returns a gpt-oss model in MXFP4, and the same as transformers dequantizes it."""
    if transformers.__version__.startswith("4."):
        pytest.skip("gpt-oss needs transformers 5")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = save_family(folder / "dequantized", BY_NAME["gpt-oss"], **{"intermediate_size": 96} | sizes)
    generator = torch.Generator().manual_seed(0)

    def convert(key, weight):
        if weight.dim() != 3:
            return None
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(121, 125, blocks.shape[:-1], generator=generator).byte()
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    return rewrite(plain, folder / "stored", {"quant_method": "mxfp4"}, convert), plain


def held_bytes(engine):
    """Returns the size of the weights that a loaded engine holds."""
    parts = engine.executor.worker.runner.forward.parts
    modules = {*parts.model.modules(), *parts.layers.modules()}
    tensors = {each for module in modules for each in module.parameters(recurse=False)}
    return sum(each.nbytes for each in tensors | {each.packed for each in modules if hasattr(each, "packed")})
