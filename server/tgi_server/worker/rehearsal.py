"""Ranks that run the same code share out its compiling, through the cache that they have in common."""

from tgi_server.config.parallel import RankInfo
from tgi_server.engine.step import Runner, RunnerWrapper
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket, Buckets
from tgi_server.platforms.interface import Device


class RehearsingRunner(RunnerWrapper):
    """Of each run of shapes, a rank first compiles one alone. Then it finds the others in the cache."""

    def __init__(self, runner: Runner, buckets: Buckets, device: Device, rank_info: RankInfo) -> None:
        super().__init__(runner)
        mesh, self._device = rank_info.mesh, device
        has_head = rank_info.stage == mesh.pipeline - 1
        order = [shape for shape in BucketManager(buckets).cold if has_head or shape.kind != "sample"]
        peers, place = mesh.tensor * mesh.data, rank_info.replica * mesh.tensor + rank_info.shard
        self._own_by_first = {
            order[at]: order[at : at + peers][place : place + 1] for at in range(0, len(order), peers)
        }
        self._waits = mesh.tensor > 1

    def warm(self, shape: Bucket) -> None:
        if (own := self._own_by_first.pop(shape, None)) is not None:
            with self._device.rehearsing(), self._device.collectives.muted():
                for each in own:
                    self._runner.warm(each)
            if self._waits:
                self._device.collectives.sum(self._device.upload_ints([0], 1).float()).tolist()
        self._runner.warm(shape)
