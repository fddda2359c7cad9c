"""A tokenizer of 256 tokens, one for each byte."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def byte_tokenizer_json():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer.to_str()
