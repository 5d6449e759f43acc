"""Reaching a NATS server, and calls that outlast its restarts."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential

from schemas.config.bus import BusConfig
from schemas.errors import BusError, ConfigError
from schemas.runtime.live import read_addresses
from schemas.runtime.run_dir import RunDir

DEFAULT_URL = "nats://127.0.0.1:4222"
REQUEST_TIMEOUT_S = 5.0
_STOCK_MAX_PAYLOAD = 1 << 20
_JETSTREAM_OFF = {10039, 10076}

logger = logging.getLogger("rollbus.bus")
T = TypeVar("T")


class Connection:
    def __init__(self, client: Client, config: BusConfig, name: str) -> None:
        self.client = client
        self.js = client.jetstream(timeout=REQUEST_TIMEOUT_S)
        self.config = config
        self.name = name

    async def call(self, what: str, request: Callable[[], Awaitable[T]]) -> T:
        """Repeat `request`, which must be safe to repeat, while the server is away, for up to `bus.timeout_s`."""
        try:
            return await self._once(request)
        except Exception as error:
            if not is_transient(error):
                raise
            logger.warning("cannot %s yet (%s); trying again", what, _cause(error))
        retrying = AsyncRetrying(
            retry=retry_if_exception(is_transient),
            wait=wait_exponential(0.05, max=1),
            stop=stop_after_delay(self.config.timeout_s),
            reraise=True,
        )
        try:
            return await retrying(self._once, request)
        except Exception as error:
            if not is_transient(error):
                raise
            raise BusError(f"could not {what} on {self.name} in {self.config.timeout_s:g} s: {_cause(error)}") from None

    async def _once(self, request: Callable[[], Awaitable[T]]) -> T:
        if self.client.is_closed:
            raise BusError(f"{self.name} closed the connection: {_cause(self.client.last_error)}")
        result = await request()
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise asyncio.CancelledError  # nats-py swallows a cancellation that lands in a flush.
        return result


def is_transient(error: BaseException) -> bool:
    if isinstance(error, nats.js.errors.APIError):
        return (error.code or 0) >= 500 and error.err_code not in _JETSTREAM_OFF
    return isinstance(error, TimeoutError | OSError | nats.errors.Error)


@asynccontextmanager
async def connect(config: BusConfig, run_dir: RunDir | None = None) -> AsyncIterator[Connection]:
    """Connect to the broker of `run_dir`'s launcher if it has one, and else to `config.url`."""
    addresses = read_addresses(run_dir) if run_dir else None
    if run_dir and addresses and addresses.own_bus_url:
        # Its supervisor may be restarting it just now.
        servers, options, patience_s = [addresses.own_bus_url], {"token": run_dir.credential}, config.timeout_s
    else:
        servers = [config.url] if isinstance(config.url, str) else config.url or [DEFAULT_URL]
        options, patience_s = _options(config), 0
    name = "the NATS server at " + ", ".join(server.rpartition("@")[2] for server in servers)
    client = Client()
    try:
        await _open(client, servers, options, patience_s, name)
        connection = Connection(client, config, name)
        await _check(connection)
        yield connection
    finally:
        with suppress(Exception):
            await asyncio.wait_for(client.close(), 2)


async def check_server(config: BusConfig) -> None:
    """Raise `BusError` unless `config.url` is a server that a run can use."""
    async with connect(config):
        pass


def _options(config: BusConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"user": config.user}
    for option, variable in ("token", config.token_env), ("password", config.password_env):
        if variable and variable not in os.environ:
            raise ConfigError(f"bus.{option}_env names {variable}, which is not set")
        options[option] = os.environ[variable] if variable else None
    for path in config.credentials_file, config.tls_ca, config.tls_cert, config.tls_key:
        if path and not path.is_file():
            raise ConfigError(f"bus: there is no file {path}")
    if config.credentials_file:
        options["user_credentials"] = str(config.credentials_file)
    if config.tls_ca or config.tls_cert:
        try:
            options["tls"] = ssl.create_default_context(cafile=config.tls_ca)
            if config.tls_cert:
                options["tls"].load_cert_chain(config.tls_cert, config.tls_key)
        except ssl.SSLError as error:
            raise ConfigError(f"bus: cannot use the TLS files: {error}") from None
    return options


async def _open(client: Client, servers: list[str], options: dict[str, Any], patience_s: float, name: str) -> None:
    """Connect `client`, or raise `BusError`.

    Told to reconnect for ever, nats-py also tries its first connection for ever, so this watches its errors and stops it.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + patience_s
    failures: list[Exception] = []
    given_up = loop.create_future()

    async def on_error(error: Exception) -> None:
        if connecting.done():
            logger.debug("%s: %s", name, _cause(error))
            return
        failures.append(error)
        if len(failures) >= 2 * len(servers) and loop.time() >= deadline and not given_up.done():
            given_up.set_result(None)

    try:
        for server in servers:
            _ = urlsplit(server).port
    except ValueError as error:
        raise ConfigError(f"bus.url: {error}") from None
    connecting = asyncio.create_task(
        client.connect(
            servers,
            error_cb=on_error,
            connect_timeout=int(REQUEST_TIMEOUT_S),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.2,  # type: ignore[arg-type]
            ping_interval=5,
            pending_size=32 << 20,
            **options,
        )
    )
    try:
        await asyncio.wait([connecting, given_up], return_when=asyncio.FIRST_COMPLETED)
        failure = connecting.exception() if connecting.done() else failures[-1]
    finally:
        connecting.cancel()
    if failure:
        raise BusError(f"cannot connect to {name}: {_cause(failure)}{_hint(failure)}")


def _hint(failure: BaseException) -> str:
    if isinstance(failure, ConnectionRefusedError):
        return "; start one with `nats-server -js`, or set bus.url"
    # A server hangs up on a wrong credential, and the client may see the reset before the error message.
    if isinstance(failure, ConnectionError) or "Authorization" in str(failure):
        return "; check the credentials under [bus]"
    return ""


async def _check(connection: Connection) -> None:
    async def has_jetstream() -> bool:
        try:
            reply = await connection.client.request("$JS.API.INFO", b"", timeout=REQUEST_TIMEOUT_S)
        except nats.errors.NoRespondersError:
            return False
        return not any(b'"err_code":%d' % code in reply.data for code in _JETSTREAM_OFF)

    if not await connection.call("reach JetStream", has_jetstream):
        raise ConfigError(f"{connection.name} has no JetStream; start it with `nats-server -js`")
    if connection.client.max_payload < _STOCK_MAX_PAYLOAD:
        raise ConfigError(f"{connection.name} has max_payload {connection.client.max_payload}; rollbus needs 1 MiB")


def _cause(error: BaseException | None) -> str:
    if isinstance(error, nats.js.errors.APIError):
        return error.description or str(error)
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error) or "no answer"
