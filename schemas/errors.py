"""The errors that rollbus raises on purpose. Their messages are written for the user and shown without a traceback."""

from pathlib import Path

KNOWN_VLLM = "rollbus is written against vLLM 0.35; docs/engines.md lists what an engine must provide."

EXIT_FAILED = 1
"""Something went wrong that a restart may cure."""
EXIT_REFUSED = 2
"""The same input would fail again, so the supervisor does not restart."""


class RollbusError(Exception):
    """The base of every error below."""

    retryable = False
    """Whether a process that ends with this error may succeed when started again."""


class ConfigError(RollbusError):
    """The config, or something that it names, cannot be used."""


class ModelError(RollbusError):
    """A model cannot be read, or cannot be trained exactly."""


class RoutingError(RollbusError):
    """Routed experts are missing, malformed or do not fit their tokens."""


class EngineError(RollbusError):
    """An engine, or the router in front of it, refused a call or did not answer."""

    retryable = True


class BusError(RollbusError):
    """The NATS server cannot be reached or cannot do what the run needs."""

    retryable = True


class PayloadError(RollbusError):
    """The bytes that an event names are missing or damaged."""

    retryable = True

    def __init__(self, *args: object, path: Path | None = None) -> None:
        super().__init__(*args)
        self.path = path
        """The file at fault. None if the damaged bytes came from the event itself or from the broker."""


class DamageError(RollbusError):
    """A file of a checkpoint or of published weights is missing, cut short or changed."""


class RecordingError(RollbusError):
    """A recording cannot be read."""


class RunError(RollbusError):
    """A run cannot start or cannot go on."""


def first_error(error: BaseException) -> BaseException:
    """The first error inside any nested exception groups, or `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
