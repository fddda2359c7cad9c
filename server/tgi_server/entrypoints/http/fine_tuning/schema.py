"""OpenAI's objects for files and fine-tuning. They are stored in the same form as they are sent."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct

ItemT = TypeVar("ItemT")

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Page(Struct, Generic[ItemT]):
    data: list[ItemT]
    has_more: bool
    object: str = "list"


class FileObject(Struct, kw_only=True):
    id: str
    bytes: int
    created_at: int
    filename: str
    object: str = "file"
    purpose: str = "fine-tune"
    status: str = "processed"


class Deleted(Struct):
    id: str
    object: str = "file"
    deleted: bool = True


class Supervised(Struct):
    hyperparameters: dict[str, Any] | None = None


class Method(Struct):
    type: Literal["supervised"]
    supervised: Supervised | None = None


class JobRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """A new job. Unknown fields are refused, as a misspelt one would otherwise show only after hours."""

    model: str
    training_file: str
    validation_file: str | None = None
    hyperparameters: dict[str, Any] | None = None
    method: Method | None = None
    suffix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}$(?!\n)")] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    metadata: Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)] | None = None
    integrations: list[Any] | None = None  # read only to be refused


class JobError(Struct):
    message: str
    code: str = "training_failed"
    param: str | None = None


class Job(Struct, kw_only=True):
    id: str
    created_at: int
    model: str
    training_file: str
    validation_file: str | None
    hyperparameters: dict[str, Any]
    method: Method
    seed: int
    metadata: dict[str, str] | None
    status: Status = "queued"
    fine_tuned_model: str | None = None
    finished_at: int | None = None
    estimated_finish: int | None = None
    trained_tokens: int | None = None
    error: JobError | None = None
    result_files: list[str] = []
    object: str = "fine_tuning.job"
    organization_id: str = ""


class Event(Struct, kw_only=True):
    id: str
    created_at: int
    message: str
    level: Literal["info", "warn", "error"] = "info"
    type: Literal["message", "metrics"] = "message"
    data: dict[str, float] = {}
    object: str = "fine_tuning.job.event"


class Checkpoint(Struct, kw_only=True):
    id: str
    created_at: int
    fine_tuned_model_checkpoint: str  # a `lora_path`
    fine_tuning_job_id: str
    metrics: dict[str, float]
    step_number: int
    object: str = "fine_tuning.job.checkpoint"
