"""Config of the broker and the recording."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat

from schemas.config.section import InputPath, Section


class BusConfig(Section):
    url: str | list[str] | None = None
    """The URL of your own NATS server, or a list of the servers of a cluster. Unset: `rollbus run` starts a server, and a service started by hand connects to `nats://127.0.0.1:4222`."""
    spill_bytes: NonNegativeInt = 64 << 10
    """A payload larger than this is written to a file in the run directory, instead of being sent through the broker."""
    max_bytes: Annotated[int, Field(ge=1 << 20)] = 1 << 30
    """The most bytes of payloads that the broker stores. While its store is full, new payloads are written to files."""
    replicas: Annotated[int, Field(ge=1, le=5)] = 1
    """For a NATS cluster: the number of servers that hold a copy of each JetStream stream."""
    timeout_s: PositiveFloat = 120
    """How long a service keeps trying to reach a broker that has stopped answering, before the service fails."""
    credentials_file: InputPath | None = None
    """A NATS `.creds` file to authenticate with."""
    token_env: str | None = None
    """The name of an environment variable that holds a token to authenticate with."""
    user: str | None = None
    """The user name to authenticate with."""
    password_env: str | None = None
    """The name of an environment variable that holds the password of `user`."""
    tls_ca: InputPath | None = None
    """The certificate file of the authority that signed the server's TLS certificate."""
    tls_cert: InputPath | None = None
    """The client's certificate file, for mutual TLS."""
    tls_key: InputPath | None = None
    """The private key file of `tls_cert`."""


class RecordingConfig(Section):
    keep_steps: NonNegativeInt | None = None
    """Bounds disk use: delete the arrays (tokens, logprobs and routes) of groups that were trained on or dropped more than this many steps before the latest complete checkpoint. Events are never deleted. Unset: keep everything."""
