"""Ray nodes on this machine, in a network that has only loopback: Ray looks for cloud services by itself."""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile

import psutil
import pytest

from harness import SCRIPTS, free_port

_MARK = "IN_OWN_NETWORK"
_UNSHARE = ("unshare", "--map-root-user", "--net")
_SET_FLAGS, _UP = 0x8914, 1


def rerun_in_own_network(request):
    """Whether the test has now been run there. Its models must be in the cache."""
    if _MARK in os.environ:
        assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] in ([], ["lo"])
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return False
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        pytest.skip("needs a network of its own, from unshare")
    command = [*_UNSHARE, sys.executable, "-m", "pytest", "--release", "--tb=short", request.node.nodeid]
    variables = os.environ | {_MARK: "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    run = subprocess.run(command, env=variables, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:]
    assert "1 passed" in run.stdout, run.stdout[-8000:]
    return True


class Cluster:
    def __init__(self, stack, folder):
        self.address = f"127.0.0.2:{free_port()}"
        self._stack, self._folder, self._count = stack, folder, 0

    def add_node(self, *flags, env=None):
        """The first is the head. Returns the function that kills it."""
        self._count += 1
        port = self.address.partition(":")[2]
        head = "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self._folder}"
        command = [
            *(SCRIPTS / "ray", "start", "--block", "--disable-usage-stats", "--object-store-memory=80000000"),
            *(f"--node-ip-address=127.0.0.{1 + self._count}", *flags),
            *(head if self._count == 1 else [f"--address={self.address}"]),
        ]
        variables = os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {})
        process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

        def kill():
            with contextlib.suppress(psutil.NoSuchProcess):
                node = psutil.Process(process.pid)
                for each in (*node.children(recursive=True), node):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()

        self._stack.enter_context(process)
        self._stack.callback(kill)
        lines = []
        assert any(lines.append(line) or b"Ray runtime started" in line for line in process.stdout), lines
        return kill


@contextlib.contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        yield Cluster(stack, folder)
