"""The engine's side of the unary calls that `protocol.rpc.EngineCalls` declares."""

import json
from pathlib import Path

from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.training import TrainingScheduler
from tgi_server.planner.report import as_json
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import EngineInfo, ImageTokens
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.rpc import EngineCalls
from tgi_server.protocol.training import JobFolder, Progress


class EngineService(EngineCalls):
    """Answers on the caller's thread while steps run. Only what changes a request waits for the loop."""

    def __init__(self, loop: EngineCoreLoop) -> None:
        self._loop = loop
        self._engine = loop.engine

    def info(self) -> EngineInfo:
        return self._engine.info

    def plan(self) -> str:
        return json.dumps(as_json(self._engine.plan))

    def model_identity(self) -> ModelIdentity:
        return self._engine.executor.model_identity()

    def read_image(self, data: bytes, tenant: str) -> ImageTokens:
        return self._engine.executor.read_image(data, tenant)

    def add_adapter(self, files: AdapterFiles) -> str:
        return self._engine.lora.add(files)

    def get_adapter(self, version: str) -> AdapterFiles:
        if (files := self._engine.lora.files.get(version)) is None:
            raise ValidationError("the engine no longer has it")
        return files

    def drop_adapter(self, version: str) -> None:
        self._loop.call(lambda: self._engine.drop_adapter(version)).result()

    def check_job(self, folder: str) -> None:
        self._training()
        self._engine.executor.check_job(JobFolder(Path(folder)))

    def train(self, folder: str | None) -> list[Progress]:
        return self._training().train(folder, lambda function: self._loop.call(function).result())

    def _training(self) -> TrainingScheduler:
        """Returns the training scheduler, or refuses the call if there is none."""
        if self._engine.training is None:
            raise ValidationError("this engine runs without --fine-tuning")
        return self._engine.training
