"""A pooling model as the front end sees it: its names, its tokenizer, and what its results mean."""

import numpy as np
from numpy.typing import NDArray

from tgi_server.config.config import Config
from tgi_server.frontend.pooling.inputs import InputEncoder
from tgi_server.protocol.messages import EngineInfo
from tgi_server.protocol.pooling import PoolingTask

Vector = NDArray[np.float32]

_SHORTEST_NORM = 1e-12  # torch's


class PoolingModel:
    def __init__(self, task: PoolingTask, engine: EngineInfo, config: Config) -> None:
        self.task = task
        self.info = info = engine.pooling[task]
        self.is_main = not engine.generates and info.model_id == engine.model_id
        self.names = tuple(config.model_names) if self.is_main else (info.model_id,)
        self.encoder = InputEncoder(task, info)

    def embedding(self, pooled: Vector, dimensions: int | None, normalize: bool | None) -> Vector:
        """Returns the embedding that a request asks for. What it leaves open follows the checkpoint."""
        if dimensions is None and normalize is None:
            # sentence-transformers cuts to the checkpoint's own length last.
            return (unit(pooled) if self.info.normalizes else pooled)[: self.info.default_dimensions]
        vector = pooled[: dimensions or self.info.default_dimensions]
        return unit(vector) if (self.info.normalizes if normalize is None else normalize) else vector

    def score(self, pooled: Vector, sigmoid: bool | None) -> float:
        """Returns a pair's logit or its sigmoid. With None, the checkpoint says which."""
        if self.info.applies_sigmoid if sigmoid is None else sigmoid:
            return float(np.exp(-np.logaddexp(0.0, -float(pooled[0]))))
        return float(pooled[0])


def pooling_models(engine: EngineInfo, config: Config) -> dict[PoolingTask, PoolingModel]:
    return {task: PoolingModel(task, engine, config) for task in engine.pooling}


def unit(vector: Vector) -> Vector:
    return vector / max(float(vector @ vector) ** 0.5, _SHORTEST_NORM)
