"""A language model without weights over a real vocabulary, and the fake device that runs it."""

import functools
import re
import time
import zlib

import numpy as np
import transformers

from fake_executor import FakeExecutor
from tgi_server.protocol.messages import Sampling, ScoredToken

_KNOWN_TEXT = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday."
# Noise between 0 and 1 is added to these logits, which decides between tokens of one kind.
_CLOSING_LOGIT = 5  # where a grammar allows no word, the model ends the JSON value
_WORD_LOGIT = 10
_KNOWN_TOKEN_LOGIT = 12
_NOISE_OFFSETS = 2**16
# A token then takes about as long as it does on a small real model.
SLOW_STEP_SECONDS = 0.03


class FakeModel:
    """Continues the days of the week, and anything else with words that depend on the whole context."""

    def __init__(self, model_id):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
        vocabulary = self.tokenizer.get_vocab()
        self._logits = np.zeros(len(vocabulary))
        words = [token_id for token, token_id in vocabulary.items() if re.fullmatch("Ġ[a-z]{4,}", token)]
        self._logits[words] = _WORD_LOGIT
        self._logits[[vocabulary[token] for token in '"]}']] = _CLOSING_LOGIT
        self._noise = np.random.default_rng(0).random(len(vocabulary) + _NOISE_OFFSETS)
        ids = self.tokenizer.encode(_KNOWN_TEXT, add_special_tokens=False)
        self._known = {(ids[at - 2], ids[at - 1]): ids[at] for at in range(2, len(ids))}

    def logits(self, context, salt=None):
        """Returns the next token's logits. With a salt, they are those of a different model."""
        offset = zlib.crc32(repr((list(context), salt)).encode()) % _NOISE_OFFSETS
        logits = self._logits + self._noise[offset : offset + len(self._logits)]
        if salt is None and (known := self._known.get(tuple(context[-2:]))) is not None:
            logits[known] = _KNOWN_TOKEN_LOGIT
        return logits

    def sample(self, context, sampling, mask=None, top_n_tokens=0):
        """Applies the bias, the grammar's mask, the temperature and the seed as a sampler does.

        Any other setting that is not neutral only changes the answer, in no meaningful way.
        """
        salt = None
        if sampling.has_penalty or sampling.watermark:
            salt = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        logits = self.logits(context, salt)
        if mask is not None:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
            logits[allowed == 0] = -np.inf
        logits[list(sampling.bias_ids)] += sampling.biases
        noise = 0
        if sampling.temperature:
            logits /= sampling.temperature
            seed = sampling.seed, len(context), sampling.top_k, sampling.top_p, sampling.typical_p
            seed += (sampling.min_p,) if sampling.min_p else ()
            noise = np.random.default_rng(zlib.crc32(repr(seed).encode())).gumbel(size=len(logits))
        return scored(logits, int(np.argmax(logits + noise)), top_n_tokens)

    def greedy(self, prompt_ids, new_tokens):
        """Returns the ids of the greedy answer, without stopping at an end token."""
        ids = list(prompt_ids)
        for _ in range(new_tokens):
            ids.append(self.sample(ids, Sampling()).id)
        return ids[len(prompt_ids) :]

    def logprobs(self, ids):
        """Returns the log-probability of each token but the first."""
        return [scored(self.logits(ids[:at]), ids[at]).logprob for at in range(1, len(ids))]


fake_model = functools.cache(FakeModel)


def scored(logits, token_id, top_n_tokens=0):
    logprobs = logits - np.log(np.exp(logits - logits.max()).sum()) - logits.max()
    top_ids = np.argpartition(-logprobs, top_n_tokens)[:top_n_tokens].tolist() if top_n_tokens else []
    top_ids = sorted((each for each in top_ids if logprobs[each] > -np.inf), key=lambda each: -logprobs[each])
    return ScoredToken(token_id, logprobs[token_id].item(), tuple(top_ids), tuple(logprobs[top_ids].tolist()))


class FakeModelExecutor(FakeExecutor):
    """Runs a `FakeModel` on the token ids that it finds in its cache."""

    def __init__(self, plan, model):
        super().__init__(plan, steps_in_flight=2)
        self.model = model
        self.step_seconds = 0

    def collect(self, handle):
        time.sleep(self.step_seconds)
        return super().collect(handle)

    def score_token(self, context, token_id, chunk):
        return scored(self.model.logits(context), token_id, chunk.top_n_tokens)

    def sample_token(self, context, chunk):
        return self.model.sample(context, chunk.sampling, chunk.token_mask, chunk.top_n_tokens)
