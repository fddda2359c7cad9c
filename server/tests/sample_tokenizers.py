"""Two real byte-level tokenizers, and small ones of the other families, each with its reference."""

from functools import cache

from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.model.tokenizer import export_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
BYTE_FALLBACK, METASPACE, WORDPIECE = "byte fallback", "metaspace", "wordpiece"

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

_CORPUS = ["a cat sat on the mat, and the dog ran", "hello world, hello there", "café au lait"]
_SPECIAL = ["<unk>", "<s>", "</s>"]


@cache
def reference(name):
    if name not in _BUILDERS:
        return AutoTokenizer.from_pretrained(name)
    backend = _BUILDERS[name]()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@cache
def files(name):
    tokenizer = reference(name)
    return export_tokenizer(tokenizer, frozenset({tokenizer.eos_token_id} - {None}))


@cache
def ours(name):
    return TextTokenizer(files(name).tokenizer_json)


def reference_text(name, ids):
    return reference(name).decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _byte_fallback():
    """Llama 2's layout: a marker for each space and one in front, and bytes for unknown characters."""
    merges = [("▁", "a"), ("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("▁", "hello"), ("▁", "▁")]
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aheloé", *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(_SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


def _metaspace():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=_SPECIAL, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    return backend


def _wordpiece():
    tokens = [*_SPECIAL, "a", "cat", "hello", "world", "##s", "##ing", ",", "."]
    backend = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.add_special_tokens(_SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    return backend


_BUILDERS = {BYTE_FALLBACK: _byte_fallback, METASPACE: _metaspace, WORDPIECE: _wordpiece}
