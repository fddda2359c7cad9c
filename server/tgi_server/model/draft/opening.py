"""Opens --draft-model, and inspects it without its weights."""

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.groups import MTP
from tgi_server.config.pooling import side_model_config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.draft.checkpoint import DraftCheckpoint
from tgi_server.model.draft.eagle3 import Eagle3Checkpoint, is_eagle3
from tgi_server.model.draft.mtp import MtpCheckpoint
from tgi_server.model.files.repository import Repository
from tgi_server.model.structure import ModelStructure, inspect_model
from tgi_server.protocol.errors import StartupError


def open_draft(config: Config, target: Checkpoint, structure: ModelStructure) -> DraftCheckpoint:
    own = side_model_config(config, "draft_model")
    assert own is not None
    is_mtp = config.scheduler.draft_model == MTP
    model = config.model if is_mtp else own.model
    model = replace(model, quantize=config.scheduler.draft_quantize, quant_config=None)
    own = replace(own, model=model, sampling=config.sampling)
    if is_mtp:
        return MtpCheckpoint(own, structure)
    if is_eagle3(Repository(own).config_json()):
        return Eagle3Checkpoint(own, target, structure)
    return DraftCheckpoint(own)


def inspect_draft(draft: DraftCheckpoint, target: ModelStructure) -> ModelStructure:
    if draft.head is not None and target.streams is not None:
        raise StartupError("A head reads one hidden state of a token, and this model has several: remove it.")
    structure = inspect_model(draft, draft.config)
    if structure.spec.uses_fallback:
        raise StartupError(f"It would run on {structure.spec.runner_reason}: name another model.")
    if structure.spec.states:
        raise StartupError("Its recurrent layers cannot take a rejected token back: name another model.")
    return structure
