"""torch's profiler around a worker's serving steps, as the PROF_* variables ask."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from torch import profiler

from tgi_server.config.groups import ObservabilityConfig
from tgi_server.config.paths import make_writable
from tgi_server.platforms.interface import Device
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


class StepProfiler:
    """Records one range of steps, and writes their trace for TensorBoard."""

    def __init__(self, config: ObservabilityConfig, device: Device, rank: int) -> None:
        self._folder = Path(config.prof_path)
        if not make_writable(self._folder):
            raise ConfigError(f"PROF_PATH {self._folder} cannot be written: name another folder.")
        # Asking for an activity that this torch lacks would fail the step that starts the profile.
        activities = set(device.profiler_activities())
        if not activities <= profiler.supported_activities():
            logger.warning("This torch cannot trace the device, so the profile will show the host alone.")
        self._device = device
        self._steps_left = config.prof_waitstep + config.prof_warmupstep + config.prof_step
        self._has_started = False
        self._profile = profiler.profile(
            activities=activities & profiler.supported_activities(),
            schedule=profiler.schedule(
                wait=config.prof_waitstep, warmup=config.prof_warmupstep, active=config.prof_step, repeat=1
            ),
            on_trace_ready=profiler.tensorboard_trace_handler(str(self._folder), f"rank{rank}"),
            record_shapes=config.prof_record_shapes,
        )

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Surrounds a step's submission, since most ranks never collect a step."""
        if not self._has_started:
            self._has_started = True
            self._profile.start()
        with profiler.record_function(name):
            yield
        if self._steps_left:
            self._steps_left -= 1
            if not self._steps_left:
                self._device.synchronize()
            self._profile.step()
            if not self._steps_left:
                self._profile.stop()
                logger.info("The profile is in %s.", self._folder)
