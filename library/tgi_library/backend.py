"""What the library needs of its engines, wherever they run."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tgi_protocol.messages import EngineInfo
from tgi_router.images import Ask
from tgi_text.validation import Validator


class Backend(NamedTuple):
    info: EngineInfo
    validator: Validator
    ask: Ask
    watch: Callable[[], Awaitable[None]]  # raises when they are lost for good
    finish_warmup: Callable[[], Awaitable[None]]
