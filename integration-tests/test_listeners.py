"""Where the launcher and its engines listen, and whom they answer."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from faulty_engine import launch_faulty
from harness import free_port, local_only, run_command
from tgi_launcher import preflight
from tgi_server.config.config import Config
from tgi_server.executor.supervision.child_main import ChildArguments
from tgi_server.executor.supervision.child_process import ChildProcess
from tgi_server.executor.supervision.reaper import Reaper
from tgi_server.protocol import rpc
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.heartbeat import create_heartbeat, open_heartbeat

pytestmark = local_only

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_stops_the_launch_and_other_blank_variables_count_as_unset(blank):
    flags = "--model-id", "./none", "--hostname", "127.0.0.1", "--port", str(free_port())
    result = run_command("text-generation-launcher", *flags, env={"API_KEY": blank, "MAX_BATCH_SIZE": blank})
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "API_KEY cannot be used: it is blank" in line


def test_both_ports_bind_a_bracketed_address_and_each_key_works():
    metrics_port, keys = free_port(), ("first,key", "second-key")
    flags = "--hostname", "[127.0.0.1]", "--prometheus-port", str(metrics_port)
    with launch_faulty(*flags, *(f"--api-key={key}" for key in keys)) as server:
        sockets = server.router().net_connections("inet")
        bound = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
        statuses = [
            server.http.get("/info", headers={"authorization": f"Bearer {key}"}).status_code
            for key in (*keys, "first", ",".join(keys))
        ]
        assert bound == {("127.0.0.1", server.port), ("127.0.0.1", metrics_port)}
        assert statuses == [200, 200, 401, 401]
        assert "tgi_ready 1" in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text


def test_a_name_binds_each_of_its_addresses_that_this_host_has(monkeypatch):
    records = {"node": ["127.0.0.2", "192.0.2.1", "127.0.0.3", "127.0.0.2"], "elsewhere": ["192.0.2.1"]}

    def resolve(name, port, **options):
        if name not in records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in records[name]]

    def bound(name):
        with preflight.listen(
            Config.from_settings(model_id="m", hostname=name), free_port(), "--port"
        ) as descriptors:
            for descriptor in descriptors:
                with socket.socket(fileno=os.dup(descriptor)) as listener:
                    yield listener.getsockname()[0]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert list(bound("node")) == ["127.0.0.2", "127.0.0.3"]
    for name, cause in (("elsewhere", "cannot assign"), ("unknown", "not known")):
        with pytest.raises(StartupError, match=f"{cause}.*another --hostname"):
            list(bound(name))


def test_make_run_binds_loopback():
    command = ["make", "--dry-run", "--old-file=.venv/.product", "run"]
    assert "--hostname 127.0.0.1" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_an_engine_on_a_tcp_port_answers_only_calls_with_the_secret(tmp_path, monkeypatch):
    """The engine is started as Ray's agent starts it."""
    paths = [ROOT / name for name in ("integration-tests", "server/tests", "testing")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
    address, secret, lines = f"127.0.0.1:{free_port()}", b"0123456789abcdef", []
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, page := create_heartbeat())
        heartbeat = open_heartbeat(page)
        heartbeat.address, heartbeat.secret = address.encode(), secret
        reaper = stack.enter_context(contextlib.closing(Reaper(str(tmp_path), "")))
        child_arguments = ChildArguments(
            config=Config.from_settings(model_id="fake", log_level="debug"), heartbeat_fds=(page,)
        )
        stack.enter_context(
            contextlib.closing(ChildProcess("faulty_engine", child_arguments, reaper, lines.append))
        )
        channel = stack.enter_context(grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS))
        grpc.channel_ready_future(channel).result(120)

        def status(method, *metadata):
            call = channel.unary_stream(rpc.method_path(method))(
                rpc.encode(()), timeout=60, metadata=metadata
            )
            with contextlib.suppress(grpc.RpcError):
                list(call)
            return call.code()

        for method in ("info", "add_adapter", rpc.GENERATE, rpc.JOIN, rpc.EXPORT_BLOCKS):
            assert status(method) == grpc.StatusCode.UNAUTHENTICATED
        assert status("info", *rpc.call_metadata(secret[:-1])) == grpc.StatusCode.UNAUTHENTICATED
        assert status("info", *rpc.call_metadata(secret)) == grpc.StatusCode.OK
    assert secret.decode() not in "".join(lines)
