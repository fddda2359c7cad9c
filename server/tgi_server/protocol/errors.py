"""Errors whose message is meant for a user: it names the cause and the fix."""

import errno
import os


class StartupError(Exception):
    """The server cannot start. Commands print the message without a traceback."""


class ConfigError(StartupError):
    """A setting is malformed, unsupported, or at odds with another, the model or the machine."""


class RequestError(Exception):
    """One request fails, alone. `error_type` is TGI's name for the kind."""

    error_type = "generation"


class ValidationError(RequestError):
    error_type = "validation"


class ContextLengthError(ValidationError):
    """The prompt, or the prompt with its answer, has more tokens than the server takes."""


class TemplateError(RequestError):
    error_type = "template_error"


class OverloadedError(RequestError):
    error_type = "overloaded"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # in seconds; the default suits a limit that any moment may lift


class UnavailableError(RequestError):
    """The server is starting or draining."""

    error_type = "healthcheck"


class DeadlineError(RequestError):
    error_type = "timeout"


class GenerationError(RequestError):
    """The engine accepted the request and could not finish it."""


def missing_extra(feature: str, library: str, extra: str) -> ConfigError:
    return ConfigError(f'{feature} needs {library}: run pip install ".[{extra}]" in a clone of tgi-hpu.')


def is_full_disk(error: BaseException | None) -> bool:
    """Recognises a full disk by the error's text, since Rust libraries and compilers pass on no errno."""
    if error is None:
        return False
    phrases = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return any(phrase in str(error) for phrase in phrases) or is_full_disk(error.__cause__)


def require_unicode(text: str, what: str = "the prompt") -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValidationError(
            f"{what} must be valid Unicode. Given: a lone surrogate at character {error.start}"
        ) from None


RESTARTING = "the engine is restarting; try again when /ready answers 200"


class UnknownModelError(ValidationError):
    pass
