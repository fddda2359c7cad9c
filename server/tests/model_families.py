"""Tokenizers with the added tokens and the end tokens of each family whose chat template the tests read."""

import re
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from sample_templates import OWN, REAL_FOLDER

# The families flag these as special. The others are added tokens that decode to their text.
_SPECIAL = re.compile(r'<\|[\w/:"|]+?\|?>|<\w+\|>|\[/?[A-Z_]+\]|\]~!?b[\]\[]|\[e~\[|<(?:start|end)_of_turn>')
_PLAIN = re.compile(
    r"<\uff5c[^<>\uff5c]+\uff5c>|\uff5cDSML\uff5c|</?(?:think|arg_key|arg_value|(?:\w+:)?tool_(?:call|response))>"
)
_TURN_ENDS = (
    *("</s>", "<|close|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "[e~["),
    *(
        "<\uff5cend▁of▁sentence\uff5c>",
        "<|return|>",
        "<|call|>",
        "<turn|>",
        "<|tool_response>",
        "<end_of_turn>",
    ),
)
# These are in a family's tokenizer, though its template never writes them.
_MORE_TOKENS = {
    "gpt-oss.jinja": "<|constrain|>",
    "Phi-4-mini.jinja": "<|tool_call|> <|/tool_call|> <|system|> <|user|>",
    "DeepSeek-R1.jinja": "<think>",
    "Qwen3-Coder.jinja": "<think> </think>",
    "Qwen3-Instruct-2507.jinja": "<think> </think>",
}
_MORE_ENDS = {"GLM-4.6.jinja": ("<|user|>", "<|observation|>"), "Phi-4-mini.jinja": ("<|end|>",)}
# Tokens that are learned from this text span the borders between markers and values, as real ones do.
_CORPUS = (
    '{"name": "set_lamp", "arguments": {"room": "kitchen", "level": 3}}\n</tool_call>',
    "</think>\n\nThe lamp is on.\n\n<function=set_lamp>\n<parameter=room>\nhall\n</parameter>\n</function>",
    '[set_lamp(room="hall", on=True), ping()]</parameter>\n</invoke>\n<invoke name="ping">',
    '"type": "string", "description": "the function of the following", "properties": {"required": [',
)


def source_of(name):
    return OWN.get(name) or (REAL_FOLDER / name).read_text()


@cache
def family_tokenizer(name, source=None, *, plain_tags=True):
    """Returns the family's tokenizer. Without `plain_tags`, a tag such as `</think>` takes several tokens."""
    source = source or source_of(name)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=420, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    text = f"{source} <s> {_MORE_TOKENS.get(name, '')}"
    special = {*_SPECIAL.findall(text), "<s>", "</s>"}
    plain = set(_PLAIN.findall(text)) if plain_tags else {each for each in _TURN_ENDS if each in text}
    backend.add_tokens([AddedToken(each, special=each in special) for each in sorted(special | plain)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def end_ids(name, tokenizer):
    added = tokenizer.get_added_vocab()
    return tuple(added[token] for token in (*_TURN_ENDS, *_MORE_ENDS.get(name, ())) if token in added)
