"""Small seeded pooling models, saved by sentence-transformers, and engines over them."""

import functools
import string

import numpy as np
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from small_models import SIZES, run, seeded
from tgi_server.config.config import Config
from tgi_server.entrypoints.engines import load_engine
from tgi_server.protocol.messages import Request
from tgi_server.protocol.pooling import Pooling

WIDTH = SIZES["hidden_size"]
LONGEST = 96
TEXTS = [
    " ".join((string.ascii_lowercase * 4)[start:][:count])
    for start, count in enumerate([1, 5, 6, 7, 30, 31, 94])
]


@functools.cache
def letter_tokenizer():
    """Returns a tokenizer with a token for each letter, and RoBERTa's ids for its own tokens."""
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", *string.ascii_lowercase])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", sep_token="</s>", model_input_names=names
    )


def save_stock(folder, family, auto_class="AutoModel", **overrides):
    config = transformers.AutoConfig.for_model(
        family, **SIZES | {"pad_token_id": 1, "head_dim": 16} | overrides
    )
    seeded(getattr(transformers, auto_class).from_config(config)).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family="bert", mode="mean", later=(), **pooling):
    stock = modules.Transformer(save_stock(folder / "stock", family), max_seq_length=LONGEST)
    parts = [stock, modules.Pooling(WIDTH, pooling_mode=mode, **pooling), *later]
    sentence_transformers.SentenceTransformer(modules=parts).save(
        str(folder / "model"), create_model_card=False
    )
    return str(folder / "model")


def save_reranker(folder, family="bert", **overrides):
    return save_stock(folder, family, "AutoModelForSequenceClassification", **{"num_labels": 1} | overrides)


def open_pooling_engine(model_id, **settings):
    return load_engine(Config.from_settings(model_id=model_id, **settings))


def embed_request(number, length, **fields):
    token_ids = tuple(3 + (number + index) % 26 for index in range(length))
    return Request(id=number, prompt_ids=token_ids, max_new_tokens=0, pooling=Pooling("embed"), **fields)


def pooling_requests(engine, task, inputs, skipped_tokens=0):
    """Returns a request for each text, or for each pair of them."""
    tokenizer, requests = Tokenizer.from_str(engine.info.pooling[task].tokenizer_json), []
    for number, encoding in enumerate(tokenizer.encode_batch(inputs)):
        pooling = Pooling(task, bytes(encoding.type_ids), skipped_tokens)
        requests.append(Request(id=number, prompt_ids=tuple(encoding.ids), max_new_tokens=0, pooling=pooling))
    return requests


def pooled(engine, task, inputs, skipped_tokens=0):
    requests = pooling_requests(engine, task, inputs, skipped_tokens)
    return np.array([np.frombuffer(output.pooled, np.float32) for [output] in run(engine, *requests)])
