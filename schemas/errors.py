"""The errors that rollbus raises on purpose. Their messages are written for the user and shown without a traceback."""

from pathlib import Path

KNOWN_VLLM = "rollbus is written against vLLM 0.35; docs/engines.md lists what an engine must provide."

EXIT_FAILED = 1
"""Something went wrong that a restart may cure."""
EXIT_REFUSED = 2
"""The same input would fail again, so the supervisor does not restart."""


class RollbusError(Exception):
    """The base class of the errors that rollbus raises on purpose. Their messages are shown without a traceback."""

    retryable = False
    """Whether a process that ends with this error may succeed when started again."""


class ConfigError(RollbusError):
    """The config is invalid, or a file, function or class that it names cannot be used."""


class ModelError(RollbusError):
    """A model's files cannot be read, or rollbus cannot train its architecture correctly."""


class RoutingError(RollbusError):
    """Routes (the experts that each token went through) are missing, malformed, or do not match their tokens."""


class EngineError(RollbusError):
    """An engine, or the router in front of it, refused a call or did not answer."""

    retryable = True
    """The engine may recover or be replaced, so the process is restarted."""


class BusError(RollbusError):
    """The NATS server cannot be reached or cannot do what the run needs."""

    retryable = True
    """The server may come back, so the process is restarted."""


class PayloadError(RollbusError):
    """A payload (a group's stored arrays, such as its tokens and logprobs) is missing or damaged."""

    retryable = True
    """The run may be able to go on without the damaged bytes, so the process is restarted."""

    def __init__(self, *args: object, path: Path | None = None) -> None:
        super().__init__(*args)
        self.path = path
        """The file at fault, or None if the damaged bytes came from an event or from the broker."""


class DamageError(RollbusError):
    """A file of a checkpoint or of published weights is missing, cut short or changed."""


class RecordingError(RollbusError):
    """A run's recording, the copy of its events in the run directory, cannot be read."""


class RunError(RollbusError):
    """A run cannot start or cannot go on."""


def first_error(error: BaseException) -> BaseException:
    """The first error inside any nested exception groups, or `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
