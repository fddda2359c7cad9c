"""A real checkpoint that recites a script, since no reasoning model is small enough to test with.

It is a GPT-2 of one layer whose block adds nothing. Each position's embedding is a large multiple of the
embedding of the token that must come next, so the output depends on the position alone.
"""

import contextlib
import tempfile
from collections import deque

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from in_process_server import serve_real_model
from model_families import end_ids, family_tokenizer
from tgi_server.entrypoints.engines import load_engine

POSITIONS = 16384
FLAGS = ("--dtype", "float32", "--execution", "eager", "--warmup", "off", "--max-batch-size", "4")
_WIDTH = 128
_MULTIPLE = 100


def save(folder, name, scripts=None):
    """Writes the checkpoint. `scripts` maps the length of a prompt to the text that answers it."""
    tokenizer = family_tokenizer(name)
    ends = end_ids(name, tokenizer)
    sizes = {"n_positions": POSITIONS, "n_embd": _WIDTH, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=list(ends), **sizes)
    model = GPT2LMHeadModel(config).requires_grad_(False)
    [block] = model.transformer.h
    for parameter in (*block.attn.c_proj.parameters(), *block.mlp.c_proj.parameters()):
        parameter.zero_()
    embeddings = torch.randn(len(tokenizer), _WIDTH, generator=torch.Generator().manual_seed(0))
    embeddings -= embeddings.mean(-1, keepdim=True)
    model.transformer.wte.weight.copy_(embeddings / embeddings.std(-1, keepdim=True))
    _write(model, 1, [], tokenizer)
    for prompt_tokens, text in sorted((scripts or {}).items()):
        _write(model, prompt_tokens, tokenizer.encode(text), tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _write(model, prompt_tokens, token_ids, tokenizer):
    """Makes the model answer a prompt of that length with the tokens, and then with end tokens."""
    positions, tokens = model.transformer.wpe.weight, model.transformer.wte.weight
    ids = [*token_ids, *[tokenizer.eos_token_id] * POSITIONS][: POSITIONS - prompt_tokens + 1]
    with torch.inference_mode():
        positions[prompt_tokens - 1 :] = _MULTIPLE * tokens[ids]


@contextlib.contextmanager
def serve_reciter(name, *flags):
    """Yields a real server, whose `recite(*scripts)` sets the answers to its next requests.

    A script is text or token ids. It is written into the weights as its request arrives, when the length of
    the prompt is known, so requests must come one at a time. `prompts` has the text of each prompt.
    """
    tokenizer, scripts, prompts = family_tokenizer(name), deque(), []

    def make_engine(config):
        engine = load_engine(config)
        add, model = engine.add, engine.executor.worker.runner.forward.parts.model

        def add_with_script(request, *others):
            prompts.append(tokenizer.decode(request.prompt_ids))
            script = scripts.popleft() if scripts else []
            token_ids = tokenizer.encode(script) if isinstance(script, str) else script
            _write(model, len(request.prompt_ids), token_ids, tokenizer)
            add(request, *others)

        engine.add = add_with_script
        return engine

    def recite(*texts):
        scripts.clear()
        scripts.extend(texts)

    with (
        tempfile.TemporaryDirectory() as folder,
        serve_real_model(str(save(folder, name)), *FLAGS, *flags, make_engine=make_engine) as server,
    ):
        server.recite, server.prompts, server.tokenizer = recite, prompts, tokenizer
        yield server
