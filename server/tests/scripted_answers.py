"""Takes a written answer through the real validator, grammar and parser, in place of a model."""

import json
import random
from functools import cache

import numpy as np

from model_families import end_ids, family_tokenizer
from tgi_server.engine.structured_output import GrammarCompiler
from tgi_server.frontend.chat.renderer import Chat, ChatRenderer
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.tool_calls.tool_set import validate_tools
from tgi_server.frontend.validation import Limits, Validator
from tgi_server.protocol.messages import Output, ScoredToken, TokenizerFiles

QUESTION = {"role": "user", "content": "What now?"}


class Family:
    """One chat template and its tokenizer."""

    def __init__(self, name, source=None, plain_tags=True):
        self.tokenizer = tokenizer = family_tokenizer(name, source, plain_tags=plain_tags)
        self.end_ids = end_ids(name, tokenizer)
        files = TokenizerFiles(
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
            chat_template=tokenizer.chat_template,
            special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
            eos_ids=self.end_ids,
        )
        sizes = {"max_input_tokens": 10**6, "max_total_tokens": 10**7, "max_top_n_tokens": 0}
        limits = Limits(vocab_size=len(tokenizer), max_stop_sequences=4, eos_ids=self.end_ids, **sizes)
        self.renderer = ChatRenderer(files)
        self.validator = Validator(TextTokenizer(files.tokenizer_json), self.renderer, limits)
        self.grammars = GrammarCompiler(files, len(tokenizer))

    def ask(self, tools=None, choice=None, *, messages=(QUESTION,), effort=None, variables=None, **options):
        tool_set = validate_tools(tools, **choice or {}) if tools else None
        chat = Chat(list(messages), tool_set, variables or {}, reasoning_effort=effort)
        return Answer(self, self.validator.validate(1, chat, Options(**options), Dialect()))

    def encode(self, text, seed=None):
        """Returns the usual tokens, or with a seed, tokens that split the text at random places."""
        ids = self.tokenizer.encode(text)
        if seed is None:
            return ids
        rng, vocabulary, added = (
            random.Random(seed),
            self.tokenizer.get_vocab(),
            self.tokenizer.get_added_vocab(),
        )
        split, letters = [], ""
        for token in [*self.tokenizer.convert_ids_to_tokens(ids), None]:
            if token is not None and token not in added:
                letters += token
                continue
            while letters:
                start = rng.choice(
                    [letters[:count] for count in range(1, 5) if letters[:count] in vocabulary]
                )
                split.append(vocabulary[start])
                letters = letters[len(start) :]
            split += [added[token]] if token else []
        return split


family = cache(Family)


class Answer:
    """One request, whose tokens a test chooses among those that the engine's mask allows."""

    def __init__(self, family, valid):
        self.family, self.valid = family, valid
        self.output = OutputProcessor(family.validator.tokenizer, valid)
        self.matcher = family.grammars.compile(valid.request) if valid.request.grammar else None

    def allowed(self):
        while not self.matcher.poll():
            pass
        mask = np.unpackbits(np.frombuffer(self.matcher.mask, np.uint8), bitorder="little")
        return np.flatnonzero(mask).tolist()

    def push(self, token_id, finish_reason=None):
        """Returns whether the grammar allows the token."""
        if self.matcher:
            if token_id not in self.allowed():
                return False
            self.matcher.advance(token_id)
        reason = "eos_token" if token_id in self.family.end_ids else finish_reason
        self.output.push(Output(request_id=1, token=ScoredToken(token_id, 0), finish_reason=reason))
        return True

    def write(self, text, seed=None):
        """Writes the text up to its first end token, which is added if need be. Returns whether it could."""
        for token_id in [*self.family.encode(text, seed), self.family.end_ids[0]]:
            if not self.push(token_id):
                return False
            if self.output.finish_reason:
                break
        return True

    @property
    def calls(self):
        for index, call in enumerate(self.output.calls):
            deltas = [each for delta in self.output.deltas for each in delta.calls if each.index == index]
            assert "".join(each.arguments for each in deltas) == call.arguments
            assert [each.is_first for each in deltas] == [True] + [False] * (len(deltas) - 1)
        return [(call.name, json.loads(call.arguments)) for call in self.output.calls]

    @property
    def parts(self):
        return self.output.reasoning, self.output.text, self.calls
