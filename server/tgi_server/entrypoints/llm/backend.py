"""What the library needs of its engines, wherever they run."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tgi_server.frontend.image_fetcher import Ask
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.messages import EngineInfo


class Backend(NamedTuple):
    info: EngineInfo
    validator: Validator
    ask: Ask
    watch: Callable[[], Awaitable[None]]  # raises when they are lost for good
    finish_warmup: Callable[[], Awaitable[None]]
