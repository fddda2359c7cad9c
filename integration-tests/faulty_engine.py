"""The real engine process over a stand-in for a card that crashes, hangs or slows down when a prompt says so.

It imports no torch, and so restarts in a moment. Tokens are given and returned as ids.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from fake_executor import FakeExecutor, fake_info
from sample_facts import IN_PLACE, LLAMA_7B

CRASH, HANG, SPIN, SLOW = range(250, 254)
# While the file that this variable names exists, the engine does what it says as it warms up.
AT_START = "FAULT_AT_START"
# With this variable set, the device computes on the host, as the CPU does.
ON_HOST = "FAULTY_ON_HOST"

_LAUNCHER = f"""#!{sys.executable}
import functools
from tgi_launcher import cli
cli.supervise = functools.partial(cli.supervise, engine_module="faulty_engine")
cli.main()
"""


class FaultyExecutor(FakeExecutor):
    def warm_up(self, bucket):
        if (path := Path(os.environ.get(AT_START, "/none"))).exists() and not self.warm_buckets:
            inject_fault(int(path.read_text()), seconds=5)
        super().warm_up(bucket)

    def collect(self, handle):
        for chunk in self.steps.pop(0).chunks:
            first_token = (
                self.cache.get((0, chunk.block_tables[0][0], 0)) if chunk.start else chunk.token_ids[0]
            )
            inject_fault(first_token, seconds=600)
        return super().collect(handle)


def inject_fault(fault, seconds):
    if fault == CRASH:
        os.kill(os.getpid(), 11)
    elif fault == HANG:
        ctypes.PyDLL(None).sleep(seconds)  # holding the interpreter's lock, as a driver may
    elif fault == SLOW:
        time.sleep(0.01)
    elif fault == SPIN:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass


def start_engine(arguments):
    from tgi_server.engine.core import EngineCore
    from tgi_server.planner.planner import make_plan

    config = arguments.config
    plan = make_plan(config, LLAMA_7B, IN_PLACE)
    if ON_HOST in os.environ:
        plan = replace(plan, device=replace(plan.device, computes_on_host=True))
    return EngineCore(config, plan, fake_info(config, plan), FaultyExecutor(plan))


@contextlib.contextmanager
def launch_faulty(*flags, name="fake", env=None):
    from harness import launch

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "text-generation-launcher")
        script.write_text(_LAUNCHER)
        script.chmod(0o700)
        paths = [
            Path(__file__).parents[1] / name for name in ("integration-tests", "server/tests", "testing")
        ]
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [*paths, *inherited])),
            "SKIP_TOKENIZER_IN_TGI": "true",
        }
        with launch(name, *flags, env=variables | (env or {}), scripts=Path(folder)) as server:
            yield server


if __name__ == "__main__":
    from tgi_server.executor.engine_process import main
    from tgi_server.executor.supervision.child_main import run_child

    run_child(lambda child_arguments: main(child_arguments, start_engine))
