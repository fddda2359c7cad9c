"""Adapters that PEFT itself makes, serves and trains."""

import warnings
from zlib import crc32

import peft
import torch

from references import Reference


def save_adapter(model_id, folder, seed=0, size=0.05, is_safe=True, **options):
    """Both factors are random, or it would add nothing."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(Reference(model_id).model, peft.LoraConfig(**options))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                generator = torch.Generator().manual_seed(crc32(name.encode()) + seed)
                parameter.copy_(size * torch.randn(parameter.shape, generator=generator))
        model.save_pretrained(
            folder, safe_serialization=is_safe, save_embedding_layers="lm_head" in str(options)
        )
    return str(folder)


def adapted(model_id, folder, is_trainable=False):
    stock = Reference(model_id)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock.model = peft.PeftModel.from_pretrained(stock.model, str(folder), is_trainable=is_trainable)
    return stock


def factors(model):
    return torch.cat([each.detach().flatten() for name, each in model.named_parameters() if "lora_" in name])


def train(model_id, folder, batches, schedule=None, max_grad_norm=None, **adamw):
    """On batches of (ids, labels). Returns the losses, and the factors before and after."""
    model = adapted(model_id, folder, is_trainable=True).model
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, **{"lr": 3e-4, "weight_decay": 0} | adamw)
    scheduler, before, losses = schedule and schedule(optimizer), factors(model), []
    for batch in batches:
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, column)), True, padding)
            for column, padding in zip(zip(*batch, strict=True), (0, -100), strict=True)
        )
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses, before, factors(model)


def error_of_change(model_id, folder, before, after):
    """How far the adapter in `folder` is from `after`, as a share of the way there."""
    return ((factors(adapted(model_id, folder).model) - after).norm() / (after - before).norm()).item()
