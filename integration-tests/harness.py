"""Real servers, in local processes or in the image that DOCKER_IMAGE names, and their reference."""

import contextlib
import functools
import io
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

import containers
from references import GPT2, SMOLLM, model_copy, reference
from server_client import SMALL_LIMITS, START_SECONDS, ServerClient

__all__ = [
    "GPT2",
    "SMALL_LIMITS",
    "SMOLLM",
    "Server",
    "launch",
    "launch_in_process",
    "local_only",
    "model_copy",
    "reference",
    "run_command",
    "run_in_process",
    "start",
]

SCRIPTS = Path(sys.executable).parent

# For a test whose need of local processes the harness cannot see in its arguments.
local_only = pytest.mark.skipif(bool(containers.image_name()), reason="needs local processes")


class Server(ServerClient):
    """A launcher's process and its children."""

    def __init__(self, process, port, log_path=None):
        super().__init__(port)
        self.process = process
        self._log_path = log_path

    def log(self):
        return self._log_path.read_text() if self._log_path else self.process.output()

    def is_running(self):
        return self.process.poll() is None

    def children(self, module="tgi_server.executor.engine_process|faulty_engine"):
        """Returns the processes that run the module, in the order of their start."""
        found = [each for each in psutil.Process(self.process.pid).children() if _runs(each, module)]
        return sorted(found, key=lambda each: (each.create_time(), each.pid))

    def router(self):
        [found] = self.children("tgi_server.entrypoints.http")
        return found

    def engine(self):
        [found] = self.children()
        return found


def _runs(process, module):
    return re.search(rf"run_module\('({module})'", " ".join(process.cmdline()))


def assert_all_end(processes, seconds=3):
    _, left = psutil.wait_procs(processes, timeout=seconds)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def start(model_id, *flags, env=None, scripts=SCRIPTS):
    """Yields a launcher that may not be ready yet."""
    begin = _start_in_image if containers.image_name() else _start_locally
    with begin(["--model-id", model_id, *flags], free_port(), env, scripts) as server:
        try:
            yield server
        finally:
            server.http.close()
            server.process.terminate()
            try:
                server.process.wait(30)
            finally:
                server.process.kill()


@contextlib.contextmanager
def _start_locally(flags, port, env, scripts):
    command = [scripts / "text-generation-launcher", "--hostname", "127.0.0.1", "--port", str(port), *flags]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        variables = os.environ | {"SHARD_UDS_PATH": f"{folder}/shard"} | (env or {})
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT, cwd=folder)
        server = Server(process, port, Path(log.name))
        server.engine_socket = Path(folder, "shard-0")
        yield server


@contextlib.contextmanager
def _start_in_image(flags, port, env, scripts):
    if scripts != SCRIPTS:
        pytest.skip("needs local processes, for its own install")
    with containers.run(flags, env, port=port) as process:
        yield Server(process, port)


@contextlib.contextmanager
def launch(model_id, *flags, **options):
    with start(model_id, *flags, **options) as server:
        server.wait_until(server.is_ready)
        yield server


def launch_in_process(model_id, *flags, env=None):
    """Like `launch`, but saves a new process's imports, for a test whose subject is not the processes."""
    if containers.image_name():
        return launch(model_id, *flags, env=env)
    from in_process_server import serve_real_model  # only here, as it imports transformers

    return serve_real_model(model_id, *flags, env=env)


def run_command(name, *arguments, env=None):
    if containers.image_name():
        with containers.run(arguments, env, program=name) as process:
            status = process.wait(START_SECONDS)
            streams = process.output(stderr=False), process.output(stdout=False)
        return subprocess.CompletedProcess([name, *arguments], status, *streams)
    run = functools.partial(subprocess.run, capture_output=True, text=True, timeout=START_SECONDS)
    return run([SCRIPTS / name, *arguments], env=os.environ | (env or {}))


def run_in_process(*arguments, env=None):
    """Like `run_command` for text-generation-server, but saves a new process's imports.

    It does not suit variables that a library reads at import, such as the Hub's, nor the stand-in for Gaudi.
    """
    if containers.image_name():
        return run_command("text-generation-server", *arguments, env=env)
    from tgi_server.entrypoints import cli

    command, status = ["text-generation-server", *map(str, arguments)], 0
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch.dict(os.environ, env or {}),
        _logging_restored(),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            cli.main()
        except SystemExit as error:
            status = error.code or 0
    return subprocess.CompletedProcess(command, status, stdout.getvalue(), stderr.getvalue())


@contextlib.contextmanager
def _logging_restored():
    """Undoes a command's set-up of logging, and hides pytest's handlers from it, as it would close them."""
    ours = [logging.getLogger(name) for name in ("tgi_launcher", "tgi_patches", "tgi_server")]
    levels = {logger: logger.level for logger in (logging.root, *ours)}
    try:
        with mock.patch.object(logging.root, "handlers", []):
            yield
    finally:
        logging.captureWarnings(False)
        for logger, level in levels.items():
            logger.setLevel(level)
