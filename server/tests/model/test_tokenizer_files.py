"""A tokenizer in any format gives the same ids as in transformers, and a missing one is refused."""

import base64
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer

from byte_tokenizer import byte_tokenizer_json
from loopback_hub import loopback_hub, use_hub
from references import TEXT
from small_models import SIZES
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import engine_info
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.protocol.errors import StartupError

SAMPLES = ("The ferry runs  twice a week.\n", " def add(a, b):\n\treturn 1871", "It's 'The' naïve 🦉")


def folder_with(folder, family, files):
    transformers.AutoConfig.for_model(family, **SIZES).save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder)


def exported_tokenizer(model_id, **settings):
    """Returns the tokenizer files that the front end receives."""
    return engine_info(create_engine_config(Config.from_settings(model_id=model_id, **settings))).tokenizer


def check_ids(files, stock):
    tokenizer = TextTokenizer(files.tokenizer_json)
    assert [tokenizer.encode(text) for text in SAMPLES] == [stock.encode(text) for text in SAMPLES]


@pytest.mark.parametrize(
    ("family", "files", "missing"),
    [
        ("gpt2", {}, "tokenizer files"),
        ("qwen2", {}, "tokenizer files"),
        ("llama", {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}, "tokenizer files"),
        ("gpt2", {"merges.txt": b"a b"}, "tokenizer files"),
        ("gpt2", {"vocab.txt": b"a\nb\nc"}, "vocabulary"),
        ("qwen2", {"vocab.json": {"a": 0, "b": 1, "ab": 2}}, "merges.txt"),
        ("gpt2", {"vocab.json": {}, "merges.txt": b""}, "vocabulary"),
    ],
)
def test_a_missing_or_partial_tokenizer_is_refused(tmp_path, family, files, missing):
    with pytest.raises(StartupError, match=f"has no .*{missing}.*--tokenizer-override"):
        Checkpoint(Config.from_settings(model_id=folder_with(tmp_path, family, files))).tokenizer()


def test_tokenizer_override_supplies_a_missing_tokenizer_unless_it_has_none(tmp_path):
    model = folder_with(tmp_path / "model", "qwen2", {})
    with pytest.raises(StartupError, match="has no tokenizer files"):
        exported_tokenizer(model, tokenizer_override=folder_with(tmp_path / "empty", "gpt2", {}))
    other = folder_with(tmp_path / "other", "gpt2", {"tokenizer.json": byte_tokenizer_json().encode()})
    check_ids(
        exported_tokenizer(model, tokenizer_override=other), transformers.AutoTokenizer.from_pretrained(other)
    )


def test_a_git_lfs_pointer_is_named(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    with pytest.raises(StartupError, match=r"tokenizer\.model is only a Git LFS pointer"):
        exported_tokenizer(folder_with(tmp_path, "llama", {"tokenizer.model": pointer}))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_sentencepiece_model_alone_is_enough(tmp_path, family):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split(". ")),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    files = {"tokenizer.model": model.getvalue(), "tokenizer_config.json": settings}
    tokenizer = exported_tokenizer(folder := folder_with(tmp_path, family, files))
    check_ids(tokenizer, transformers.AutoTokenizer.from_pretrained(folder))
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert TextTokenizer(tokenizer.tokenizer_json).encode(TEXT) == original.encode(TEXT, add_bos=True)


def test_a_tiktoken_model_alone_is_enough(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"he", b"The", b" a"]
    ranks = b"".join(b"%b %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    files = {
        "tokenizer.model": ranks,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    tokenizer = exported_tokenizer(folder := folder_with(tmp_path, "llama", files))
    check_ids(tokenizer, transformers.AutoTokenizer.from_pretrained(folder))
    assert TextTokenizer(tokenizer.tokenizer_json).encode("The a") == [257, 258]


def test_the_hub_id_chooses_the_tokenizer_as_in_transformers(tmp_path, monkeypatch):
    """For this id, transformers uses tokenizer.json as it is, and not the class that the files name."""
    model_id = "deepseek-ai/deepseek-coder-tiny"
    tokenizer_json = json.loads(byte_tokenizer_json()) | {"normalizer": {"type": "Lowercase"}}
    files = {"tokenizer.json": tokenizer_json, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}
    folder = Path(folder_with(tmp_path / "model", "llama", files))
    with loopback_hub(model_id, "a" * 40, {path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
        use_hub(monkeypatch, hub, tmp_path / "hub")
        check_ids(exported_tokenizer(model_id), transformers.AutoTokenizer.from_pretrained(model_id))


@pytest.mark.release
@pytest.mark.parametrize("others", [{}, {"tokenizer.json": byte_tokenizer_json().encode()}])
def test_a_tekken_tokenizer_is_converted_when_mistral_common_is_installed(tmp_path, others):
    import mistral_common

    tekken = (Path(mistral_common.__file__).parent / "data" / "tekken_240911.json").read_bytes()
    files = exported_tokenizer(folder := folder_with(tmp_path, "mistral", {"tekken.json": tekken} | others))
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(stock).__name__.startswith("MistralCommon")
    check_ids(files, stock)
    chat = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant", "user"), "abc", strict=True)
    ]
    rebuilt = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(files.tokenizer_json),
        chat_template=files.chat_template,
        **files.special_tokens,
    )
    assert rebuilt.apply_chat_template(chat)["input_ids"] == stock.apply_chat_template(chat)["input_ids"]
    assert stock.eos_token_id in files.eos_ids
