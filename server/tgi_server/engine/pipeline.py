"""Scheduling for a pipeline: as many steps in flight as there are stages, each with its own requests."""

from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.sequence import Sequence
from tgi_server.planner.limits import ceil_div


class PipelineScheduler(Scheduler):
    """A token is drawn at the last stage and needed at the first, so no row runs on a placeholder."""

    def _must_wait(self) -> bool:
        return False

    def _ready_to_decode(self) -> list[Sequence]:
        decoding = super()._ready_to_decode()
        share = ceil_div(len(decoding), self._plan.mesh.pipeline)
        return [sequence for sequence in decoding if not sequence.pending][:share]
