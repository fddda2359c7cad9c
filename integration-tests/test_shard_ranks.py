"""`text-generation-server serve` end to end on a tiny model, on one rank and on two, as TGI launches it."""

import contextlib

import psutil
import pytest

from harness import local_only
from references import Reference
from shard_driver import Entry, launch_shard
from small_models import save_model
from tgi_benchmark import static
from tgi_server.frontend.options import Options

pytestmark = [pytest.mark.servers, local_only]

VARIABLES = {"EXECUTION": "eager", "WARMUP": "off", "MAX_BATCH_SIZE": "4", "MAX_TOTAL_TOKENS": "256"}


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_router_and_the_static_benchmark_are_served_and_sigterm_leaves_nothing(tmp_path, world_size):
    model, sockets = save_model(tmp_path / "model", vocab_size=50257), tmp_path / "sockets"
    sockets.mkdir()
    flags = ("--dtype", "float32", *["--sharded"] * (world_size > 1))
    with contextlib.ExitStack() as stack:
        shards = []
        for rank in range(world_size):
            variables = VARIABLES | {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
            shards.append(stack.enter_context(launch_shard(model, *flags, env=variables, folder=sockets)))

        stock, router = Reference(model), shards[0].router("3.3")
        entries = [Entry(text, 8, stopping={"ignore_eos_token": True}) for text in ("Once", "upon a time")]
        for entry in router.run(*entries):
            assert entry.ending.generated_tokens == 8
            assert entry.ids == stock.greedy_choices(stock.tokenizer.encode(entry.text), entry.ids)
        assert any(level == "WARNING" and "Warmup is off" in text for level, text in shards[0].log())

        with static.attach(shards[0].socket_path) as engine:
            options = Options(max_new_tokens=4, ignore_eos=True)
            [batch] = static.measure_batches(engine, [2], 8, options, warmups=0, runs=1, seed=0)
        assert batch.runs[0].decode_seconds > 0
        assert router.probe().generations

        children = psutil.Process(shards[0].process.pid).children()
        assert sum("engine_process" in " ".join(child.cmdline()) for child in children) == (
            0 if world_size == 1 else world_size
        )
        for shard in shards:
            shard.process.terminate()
            assert shard.process.wait(30) == 0
        _, alive = psutil.wait_procs(children, 30)
        assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(sockets.iterdir()) == []
