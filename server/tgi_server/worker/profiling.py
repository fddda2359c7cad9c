"""The PROF_* variables: torch's profiler around a runner's serving steps."""

import logging
from pathlib import Path
from typing import Any

from torch import profiler

from tgi_server.config.compile_cache import make_writable
from tgi_server.config.config import Config
from tgi_server.engine.step import Runner, RunnerWrapper, Step
from tgi_server.platforms.interface import Device
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


def with_profiler(runner: Runner, config: Config, device: Device, rank: int = 0) -> Runner:
    if config.observability.prof_step and rank in config.observability.prof_ranks:
        return _ProfiledRunner(runner, config, device, rank)
    return runner


class _ProfiledRunner(RunnerWrapper):
    def __init__(self, runner: Runner, config: Config, device: Device, rank: int) -> None:
        folder = Path(config.observability.prof_path)
        if not make_writable(folder):
            raise ConfigError(f"PROF_PATH {folder} cannot be written: name another folder.")
        # Asking for an activity that this torch lacks would fail the step that starts the profile.
        activities = set(device.profiler_activities())
        if not activities <= profiler.supported_activities():
            logger.warning("This torch cannot trace the device, so the profile will show the host alone.")
        super().__init__(runner)
        self._folder = folder
        self._device = device
        self._steps_left = (
            config.observability.prof_waitstep
            + config.observability.prof_warmupstep
            + config.observability.prof_step
        )
        self._started = False
        self._profile = profiler.profile(
            activities=activities & profiler.supported_activities(),
            schedule=profiler.schedule(
                wait=config.observability.prof_waitstep,
                warmup=config.observability.prof_warmupstep,
                active=config.observability.prof_step,
                repeat=1,
            ),
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), f"rank{rank}"),
            record_shapes=config.observability.prof_record_shapes,
        )

    def submit(self, step: Step) -> Any:
        if not self._started:
            self._started = True
            self._profile.start()
        with profiler.record_function(str(step.bucket)):
            ticket = self._runner.submit(step)
        # Not when it is collected, which most ranks never do.
        if self._steps_left:
            self._steps_left -= 1
            if not self._steps_left:
                self._device.synchronize()
            self._profile.step()
            if not self._steps_left:
                self._profile.stop()
                logger.info("The profile is in %s.", self._folder)
        return ticket
