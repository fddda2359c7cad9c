"""Maps each kind of failure to an HTTP status and TGI's JSON body."""

from msgspec import Struct

from tgi_server.protocol.errors import (
    DeadlineError,
    GenerationError,
    OverloadedError,
    RequestError,
    TemplateError,
    UnavailableError,
    UnknownModelError,
    ValidationError,
)


class ErrorBody(Struct):
    error: str
    error_type: str


class BodyError(RequestError):
    """The request's body cannot be read as the route's schema."""

    error_type = "validation"

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BatchSizeError(ValidationError):
    error_type = "batch size exceeded"


class SuffixError(ValidationError):
    error_type = "suffix not supported"


class NotStoredError(ValidationError):
    """The request names a response or an item that the store does not have."""

    error_type = "not_found"


class PreviousResponseError(NotStoredError):
    pass


_STATUS_AND_PREFIX: tuple[tuple[type[RequestError], int, str], ...] = (
    (PreviousResponseError, 400, ""),
    (NotStoredError, 404, ""),
    (UnknownModelError, 404, "No such model: "),
    (ValidationError, 422, "Input validation error: "),
    (TemplateError, 422, "Template error: "),
    (OverloadedError, 429, ""),
    (GenerationError, 424, "Request failed during generation: "),
    (UnavailableError, 503, "Not ready: "),
    (DeadlineError, 504, ""),
)


def describe(error: RequestError) -> tuple[int, ErrorBody]:
    if isinstance(error, BodyError):
        return error.status, ErrorBody(str(error), error.error_type)
    for kind, status, prefix in _STATUS_AND_PREFIX:
        if isinstance(error, kind):
            return status, ErrorBody(f"{prefix}{error}", error.error_type)
    return 500, ErrorBody(str(error), error.error_type)
