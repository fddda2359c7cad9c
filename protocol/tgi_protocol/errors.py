"""Errors whose message is meant for a user: it names the cause and the fix."""


class StartupError(Exception):
    """The server cannot start. Commands print the message without a traceback."""


class ConfigError(StartupError):
    """A setting is malformed, unsupported, or at odds with another, the model or the machine."""


class RequestError(Exception):
    """One request fails, alone. `error_type` is TGI's name for the kind."""

    error_type = "generation"


class ValidationError(RequestError):
    error_type = "validation"


class TemplateError(RequestError):
    error_type = "template_error"


class OverloadedError(RequestError):
    error_type = "overloaded"


class UnavailableError(RequestError):
    """The server is starting or draining."""

    error_type = "healthcheck"


class GenerationError(RequestError):
    """The engine accepted the request and could not finish it."""
