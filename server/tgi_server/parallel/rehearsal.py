"""Ranks that run the same code share out its compiling, through the cache that they have in common."""

from tgi_protocol.mesh import Seat
from tgi_server.devices.base import Device
from tgi_server.engine.step import Runner, RunnerWrapper
from tgi_server.plan.buckets import Buckets, Shape
from tgi_server.plan.warm_set import WarmSet


class RehearsingRunner(RunnerWrapper):
    """Of each run of shapes, a rank first compiles one alone. Then it finds the others in the cache."""

    def __init__(self, runner: Runner, buckets: Buckets, device: Device, seat: Seat) -> None:
        super().__init__(runner)
        mesh, self._device = seat.mesh, device
        has_head = seat.stage == mesh.pipeline - 1
        order = [shape for shape in WarmSet(buckets).cold if has_head or shape.kind != "sample"]
        peers, place = mesh.tensor * mesh.data, seat.replica * mesh.tensor + seat.shard
        self._own_by_first = {
            order[at]: order[at : at + peers][place : place + 1] for at in range(0, len(order), peers)
        }
        self._waits = mesh.tensor > 1

    def warm(self, shape: Shape) -> None:
        if (own := self._own_by_first.pop(shape, None)) is not None:
            with self._device.rehearsing(), self._device.collectives.muted():
                for each in own:
                    self._runner.warm(each)
            if self._waits:
                self._device.collectives.sum(self._device.upload_ints([0], 1).float()).tolist()
        self._runner.warm(shape)
