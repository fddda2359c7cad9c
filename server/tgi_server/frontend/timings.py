"""Where one request's time went."""

from msgspec import Struct


class Timings(Struct, frozen=True, kw_only=True):
    """In seconds."""

    validation: float
    queue: float
    inference: float
    per_token: float

    @property
    def total(self) -> float:
        return self.validation + self.queue + self.inference
