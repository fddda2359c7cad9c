"""The real HTTP application, `AsyncLLM` and `EngineCore` on threads of the test's own process.

The server listens on a loopback port, so the real client libraries work against it.
"""

import asyncio
import contextlib
import functools
import io
import logging
import socket

from fake_model import FakeModelExecutor, fake_model
from server_client import ServerClient
from tgi_launcher.cli import read_flags
from tgi_server.config.arguments import read_settings
from tgi_server.engine.core import EngineCore
from tgi_server.engine.structured_output import GrammarCompiler
from tgi_server.entrypoints.engines import open_async_llm
from tgi_server.entrypoints.http import lifecycle
from tgi_server.entrypoints.http.app import create_app
from tgi_server.entrypoints.http.service import Service
from tgi_server.entrypoints.llm.event_loop import EventLoopThread
from tgi_server.executor.create_engine import engine_info
from tgi_server.executor.engine_config import create_engine_config

_FAKE_DEVICE_FLAGS = (
    *("--device", "cpu", "--execution", "eager", "--warmup", "full"),
    *("--config-override", '{"num_hidden_layers": 1}'),  # inspecting a model takes time for each layer
)


class InProcessServer(ServerClient):
    """On the fake device, it also has that device's `executor`, its `model` and the `tokenizer`."""

    def __init__(self, port, llm, log):
        super().__init__(port)
        self._llm = llm
        self._log = log

    def log(self):
        return self._log.getvalue()

    def is_running(self):
        return not self._llm.is_shut_down.is_set()


@contextlib.contextmanager
def serve(model_id, *flags, env=None):
    """Yields a ready server on the fake device, given the launcher's flags and variables.

    The plan, the tokenizer, the chat template and the grammar masks are the model's own. No weights load.
    """
    flags = (*_FAKE_DEVICE_FLAGS, *flags)
    plan, info, grammars = _inspect(model_id, flags)
    executor = FakeModelExecutor(plan, fake_model(model_id))

    def make_engine(config):
        return EngineCore(config, plan, info, executor, grammars)

    with _serve(_read_config(model_id, flags, env), make_engine=make_engine) as server:
        server.executor, server.model, server.tokenizer = executor, executor.model, executor.model.tokenizer
        yield server


def serve_real_model(model_id, *flags, env=None, **engine_options):
    """Like `serve`, but the model's weights run on the CPU. It saves the imports of a new process."""
    return _serve(_read_config(model_id, ("--device", "cpu", *flags), env), **engine_options)


def _read_config(model_id, flags, variables=None):
    return read_settings(read_flags(["--model-id", model_id, *flags]), variables or {}).config


@functools.cache
def _inspect(model_id, flags):
    engine_config = create_engine_config(_read_config(model_id, flags), plan_only=True)
    info = engine_info(engine_config)
    return engine_config.plan, info, GrammarCompiler(info.tokenizer, info.vocab_size)


@contextlib.contextmanager
def _serve(config, **engine_options):
    with (
        _captured_log() as log,
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(EventLoopThread()) as loop,
    ):
        llm = loop.enter(open_async_llm(config, **engine_options))
        server = InProcessServer(listener.getsockname()[1], llm, log)
        loop.enter(_listening(llm, listener))
        with server.http:
            server.wait_until(server.is_ready)
            yield server


@contextlib.asynccontextmanager
async def _listening(llm, listener):
    service = Service(llm)
    http = lifecycle._http_server(create_app(service))
    running, listening = asyncio.create_task(service.run()), asyncio.create_task(http.serve([listener]))
    try:
        yield
    finally:
        http.should_exit = True
        await listening
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running  # it raises any error that ended it earlier


@contextlib.contextmanager
def _captured_log():
    """Yields a buffer with all that the server logs, and with the warnings of its libraries."""
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger("tgi_server")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logging.root.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)
