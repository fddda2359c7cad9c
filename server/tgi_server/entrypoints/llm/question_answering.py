"""Extractive question answering with an encoder model, for `LLM.answer`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tgi_server.config import environment
from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import Config
from tgi_server.model.files.repository import Repository
from tgi_server.platforms.selection import prepare_device
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.question_answering import Span, best_span, windows_of

_SUPPORTED_SETTINGS = (
    *("model_id", "revision", "trust_remote_code", "huggingface_hub_cache", "weights_cache_override"),
    *("tokenizer_override", "config_override", "random_weights", "device", "device_ids", "dtype", "quantize"),
    *("execution", "disable_custom_kernels", "compile_cache", "rebuild_compile_cache", "warmup"),
    *(
        "max_total_tokens",
        "max_batch_size",
        "prefill_buckets",
        "minimal_buckets",
        "pad_sequence_to_multiple_of",
    ),
    *("pt_hpu_lazy_mode", "enable_hpu_graph", "log_level", "json_output"),
    "max_stop_sequences",  # the library has a default of its own
)
_QUESTIONS_PER_CALL = 256


def is_question_answering(config: Config) -> bool:
    environment.prepare_hub_client()
    return Repository(config).is_question_answering


class Questions:
    """Holds the encoder, and runs it on the one thread that touches the device."""

    def __init__(self, config: Config, thread: ThreadPoolExecutor) -> None:
        unused = {f"`{name}`": name not in _SUPPORTED_SETTINGS for name in config.non_default_settings()}
        refuse_settings(unused, "it is not for a question-answering encoder")
        open_device = prepare_device(config)
        from tgi_server.worker.question_answering import Encoder  # torch must follow the device's preparation

        self.encoder = Encoder(config, open_device)
        self._tokenizer = self.encoder.tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._thread = thread

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config) -> AsyncIterator["Questions"]:
        with ThreadPoolExecutor(1, "engine") as thread:
            yield await asyncio.wrap_future(thread.submit(cls, config, thread))

    async def answer(self, questions: Any, contexts: Any, max_tokens: int) -> list[Span]:
        """Returns a span for each pair. A single text, on either side, is paired with all of the other."""
        if not (isinstance(max_tokens, int) and max_tokens > 0):
            raise ValidationError("`max_answer_tokens` must be a whole number above 0")
        lists = [each if isinstance(each, str) else list(each) for each in (questions, contexts)]
        if len(counts := {len(each) for each in lists if isinstance(each, list)} or {1}) > 1:
            raise ValidationError("`questions` and `contexts` must be of one length, or one must be a text")
        [count] = counts
        pairs = list(zip(*([each] * count if isinstance(each, str) else each for each in lists), strict=True))
        windows = []
        for index, (question, context) in enumerate(pairs):
            try:
                windows.append(windows_of(self._tokenizer, question, context, self.encoder.lengths[-1]))
            except ValidationError as error:
                raise ValidationError(f"Question {index}: {error}") from None
        spans: list[Span] = []
        for at in range(0, count, _QUESTIONS_PER_CALL):  # Ctrl-C takes effect between these
            chunk = slice(at, at + _QUESTIONS_PER_CALL)
            spans += await asyncio.wrap_future(
                self._thread.submit(self._find_spans, pairs[chunk], windows[chunk], max_tokens)
            )
        return spans

    def _find_spans(self, pairs: Sequence[Any], windows: Sequence[list[Any]], max_tokens: int) -> list[Span]:
        indexed = [(index, window) for index, group in enumerate(windows) for window in group]
        found: list[list[Span]] = [[] for _ in pairs]
        for number, logits in self.encoder.score([window for _, window in indexed]):
            index, window = indexed[number]
            found[index].append(best_span(window, logits, pairs[index][1], max_tokens))
        return [max(spans, key=lambda span: span.score) for spans in found]
