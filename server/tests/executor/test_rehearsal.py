import contextlib
from types import SimpleNamespace

from paper_device import make_engine
from tgi_server.config.parallel import ParallelLayout
from tgi_server.layers.collectives import Collectives
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.worker.rehearsal import RehearsingRunner


def test_each_shape_is_compiled_by_one_rank_before_all_need_it():
    buckets, mesh, cache, compiled = (
        make_engine()[0].plan.buckets,
        ParallelLayout(data=3),
        set(),
        [[], [], []],
    )
    device = SimpleNamespace(rehearsing=contextlib.nullcontext, collectives=Collectives("gloo"))
    calls = [[] for _ in range(mesh.data)]
    for replica, own in enumerate(calls):
        runner = RehearsingRunner(
            SimpleNamespace(warm=own.append), buckets, device, mesh.rank_infos(replica)[0]
        )
        for shape in BucketManager(buckets).cold:
            runner.warm(shape)
    for turn in range(max(map(len, calls))):  # the ranks run side by side
        for own, shapes in zip(calls, compiled, strict=True):
            shapes += [shape for shape in own[turn : turn + 1] if shape not in cache]
        cache.update(*compiled)
    assert sorted(shape for shapes in compiled for shape in shapes) == sorted(buckets.all)
    assert max(map(len, compiled)) - min(map(len, compiled)) <= 1
