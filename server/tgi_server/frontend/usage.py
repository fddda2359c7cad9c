"""What one request has used, for its line in the log. It holds no text of the request or of its answer."""

from collections.abc import Iterable

from msgspec import Struct, field


class Usage(Struct):
    """Adds up all the prompts and answers of a request. What it never reached stays None."""

    model: str | None = None  # the served model's or the adapter's own name, not the client's word for it
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    finish_reasons: set[str] = field(default_factory=set)
    queued_seconds: float | None = None  # of the answer that began first
    first_token_at: float | None = None  # by `time.perf_counter`

    def add_prompt(self, tokens: int) -> None:
        self.prompt_tokens = (self.prompt_tokens or 0) + tokens

    def note_first_token(self, now: float, queued_seconds: float) -> None:
        if self.first_token_at is None:
            self.first_token_at, self.queued_seconds = now, queued_seconds

    def add_answers(self, tokens: int, cached_tokens: int, finish_reasons: Iterable[str | None]) -> None:
        self.generated_tokens = (self.generated_tokens or 0) + tokens
        self.cached_tokens = (self.cached_tokens or 0) + cached_tokens
        self.finish_reasons.update(filter(None, finish_reasons))
