"""A rank's side of fine-tuning, and the commands through which the job drives all the ranks alike."""

from collections.abc import Iterator

from msgspec import Struct

from tgi_server.engine.step import TrainingUnit
from tgi_server.model.partition import ModelPartition
from tgi_server.planner.buckets import training_lengths
from tgi_server.protocol.training import Example, TrainingSettings
from tgi_server.training.batches import pack
from tgi_server.training.learner import TrainableAdapter
from tgi_server.training.passes import ServedModel, TrainingPass


class AllocateAdapter(Struct, tag=True):
    """Allocates the adapter and the optimizer's state, filled with zeros."""

    settings: TrainingSettings
    layers: dict[str, tuple[int, float]]  # the LoRA rank and scale, by the name of the linear layer


class BroadcastAdapter(Struct, tag=True):
    """Copies what the first rank has loaded into them to the other ranks."""


class StartPass(Struct, tag=True):
    examples: tuple[Example, ...]
    loss_weight: float
    seed: int | None  # None for validation


class RunUnit(Struct, tag=True):
    """Runs the next unit of the current pass."""


class OptimizerStep(Struct, tag=True):
    learning_rate: float
    step: int


class Release(Struct, tag=True):
    """Frees all of a job's tensors."""


TrainingCommand = AllocateAdapter | BroadcastAdapter | StartPass | RunUnit | OptimizerStep | Release


class Trainer:
    """Holds one rank's copy of the adapter that is being trained, and the pass that is under way."""

    def __init__(self, model: ServedModel, partition: ModelPartition, tensor_size: int) -> None:
        self.model = model
        self.lengths = training_lengths(model.spec, model.device.spec)
        self.adapter: TrainableAdapter | None = None
        self.current_pass: TrainingPass | None = None
        self.next_unit: TrainingUnit | None = None  # None once the pass has ended
        self._partition = partition
        self._tensor_size = tensor_size
        self._units: Iterator[TrainingUnit] = iter(())

    def run(self, command: TrainingCommand) -> None:
        match command:
            case AllocateAdapter(settings, layers):
                linears, device = self.model.spec.linears_by_name, self.model.device.torch_device
                self.adapter = TrainableAdapter(
                    layers, linears, settings, self._partition, self._tensor_size, device
                )
            case BroadcastAdapter():
                assert self.adapter is not None
                self.adapter.broadcast()
            case StartPass(examples, loss_weight, seed):
                assert self.adapter is not None
                batch = pack(examples, self.lengths)
                self.current_pass = TrainingPass(self.model, self.adapter, batch, loss_weight, seed)
                self._units = self.current_pass.units()
                self.next_unit = next(self._units)
            case RunUnit():
                if (unit := next(self._units, None)) is None:
                    self.current_pass = None
                self.next_unit = unit
            case OptimizerStep(learning_rate, step):
                assert self.adapter is not None
                self.adapter.optimizer_step(learning_rate, step)
            case Release():
                self.adapter, self.current_pass, self._units = None, None, iter(())
                return  # a job that has failed must end even if the device would raise again
        self.model.device.synchronize()
