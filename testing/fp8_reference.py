"""What FP8 should compute: the stock model, with each value rounded as the card would round it."""

import torch
import transformers
from torch.nn import functional
from transformers.pytorch_utils import Conv1D


def rounded(tensor, largest, dtype=torch.float8_e4m3fn):
    return tensor.clamp(-largest, largest).to(dtype).float()


def rounded_by_row(rows, largest):
    scales = rows.abs().amax(-1, keepdim=True) / largest
    return rounded(rows * scales.reciprocal(), largest) * scales


def rounded_by_head(heads, largest, dtype):
    scales = (heads.abs().amax(-1, keepdim=True) / largest).bfloat16().float()
    return rounded(heads / scales, largest, dtype) * scales


def dequantized_model(folder, largest, cache=None):
    """`cache` is (largest, dtype) for the keys and values. With no `largest`, the weights are exact."""

    def attention(module, query, key, value, attention_mask, scaling=None, **_):
        if cache is not None:
            key, value = rounded_by_head(key, *cache), rounded_by_head(value, *cache)
        output = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    name = f"rounded_{id(attention)}"
    transformers.AttentionInterface.register(name, attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=name).float()
    model.requires_grad_(False)
    for module in model.base_model.modules():
        if largest is not None and isinstance(module, (torch.nn.Linear, Conv1D)):
            rows = module.weight.T if isinstance(module, Conv1D) else module.weight
            rows.copy_(rounded_by_row(rows, largest))
            module.register_forward_pre_hook(lambda _, args: rounded_by_row(args[0], largest))
    return model


def errors(model, answers):
    """For each (prompt ids, answer ids, log-probabilities): how far each of those is from the model's."""
    found = []
    for prompt_ids, answer_ids, logprobs in answers:
        logits = model(torch.tensor([[*prompt_ids, *answer_ids]]), use_cache=False).logits[0]
        expected = logits[len(prompt_ids) - 1 : -1].log_softmax(-1)[range(len(answer_ids)), answer_ids]
        found.append((expected - torch.tensor(logprobs)).abs())
    return torch.cat(found)
