"""Scheduling for the fallback runner, whose rows are all as wide as the widest."""

from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import Step
from tgi_server.planner.limits import ceil_div


class DenseScheduler(Scheduler):
    def _schedule_prefill(self) -> Step | None:
        if (sequence := next(self._prompts(), None)) is None:
            return None
        count, size = min(sequence.outstanding, self.most_prefill_tokens), self._limits.block_size
        if not (count := self._within_image_time(sequence, count)):
            return None
        end = sequence.scheduled + count
        shape = self._shapes.fit("prefill", count, ceil_div(end, size))
        # Where context and padding would overflow the row, tokens are read again in the padding's place.
        sequence.scheduled = min(sequence.scheduled, self._limits.row_width(shape.blocks) - shape.tokens)
        return self._prefill_step([(sequence, end - sequence.scheduled)], shape)

    def _schedule_decode(self) -> Step | None:
        """Those that no shape has room for go first the next time."""
        work: list[tuple[Sequence, int]] = []
        widest = 0
        for sequence in self._ready_to_decode()[: self.most_requests]:
            if self._shapes.find("decode", len(work) + 1, max(widest, len(sequence.blocks))):
                work.append((sequence, 1))
                widest = max(widest, len(sequence.blocks))
        if not work:
            return None
        self._decode_is_due = False
        return self._decode_step(self._launch(work), widest)
