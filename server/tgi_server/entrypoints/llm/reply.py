"""One request's outputs, as they come from the dispatcher."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Sequence

from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.entrypoints.llm.results import CompletionOutput, Logprobs, RequestOutput, logprobs_of
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.validation import ValidRequest
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import Hypothesis, Output

logger = logging.getLogger(__name__)


class Reply:
    def __init__(
        self,
        tokenizer: TextTokenizer,
        valid: ValidRequest,
        params: SamplingParams,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.request = valid.request
        self.ended = asyncio.Event()
        self._tokenizer = tokenizer
        self._params = params
        self._on_text = on_text
        self._answer = OutputProcessor(tokenizer, valid)
        self._hypotheses: Sequence[Hypothesis] = ()
        self._error: str | None = None

    def receive(self, output: Output) -> None:
        if self.ended.is_set():  # it has met a stop, and its cancellation is on the way
            return
        self._hypotheses, piece = output.hypotheses, self._answer.push(output)
        if piece.released and self._on_text:
            self._on_text(piece.released)
        if piece.ending is not None:
            self.ended.set()

    def fail(self, error: RequestError) -> None:
        if not self.ended.is_set():
            logger.warning("An answer has failed: %s", error)
            self._error = str(error)
            self.ended.set()

    def generated_ids(self) -> list[int]:
        return [token.id for token in self._answer.tokens]

    @staticmethod
    def gather(replies: Sequence["Reply"]) -> RequestOutput:
        first = replies[0]
        outputs, count = [each for reply in replies for each in reply._outputs()], first._params.n
        if count < len(replies):
            outputs.sort(
                key=lambda each: (bool(each.error), -each.cumulative_logprob / max(len(each.token_ids), 1))
            )
        return RequestOutput(
            prompt=first._answer.valid.prompt_text,
            prompt_token_ids=list(first.request.prompt_ids),
            outputs=[dataclasses.replace(each, index=index) for index, each in enumerate(outputs[:count])],
            prompt_logprobs=first._prompt_logprobs(),
        )

    def _outputs(self) -> list[CompletionOutput]:
        return [self._of_beam(each) for each in self._hypotheses] or [self._output(self._answer)]

    def _of_beam(self, hypothesis: Hypothesis) -> CompletionOutput:
        answer, (*tokens, last) = OutputProcessor(self._tokenizer, self._answer.valid), hypothesis.tokens
        for token in tokens:
            answer.push(Output(request_id=0, token=token))
        answer.push(Output(request_id=0, token=last, finish_reason=hypothesis.finish_reason))
        return self._output(answer, hypothesis.score)

    def _output(self, answer: OutputProcessor, score: float | None = None) -> CompletionOutput:
        tokens, count = answer.tokens, self._params.logprobs
        return CompletionOutput(
            index=0,
            text=answer.text,
            token_ids=[token.id for token in tokens],
            finish_reason="error" if self._error else "length" if answer.ending == "length" else "stop",
            cumulative_logprob=sum(token.logprob for token in tokens),
            logprobs=None if count is None else logprobs_of(tokens, count),
            score=score,
            error=self._error,
        )

    def _prompt_logprobs(self) -> list[Logprobs | None] | None:
        if (count := self._params.prompt_logprobs) is None:
            return None
        return [
            None,
            *logprobs_of([each.score for each in self._answer.prompt_tokens() if each.score], count),
        ]
