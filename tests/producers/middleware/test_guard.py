"""The middleware around the embedded engine, in this process, so that every test has a freshly started one."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
import torch
from starlette.responses import Response

from producers.engine.app import build_app
from producers.engine.server import load_frontend
from producers.middleware import read_ahead
from producers.middleware.guard import (
    CREDENTIAL_FILE_VARIABLE,
    GATED_VARIABLE,
    LOAD_TIMEOUT_VARIABLE,
    MAX_BODY_BYTES,
    STALL_TIMEOUT_VARIABLE,
    EngineMiddleware,
)
from producers.middleware.health import LEASE_S
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.engine_health import ABOUT, LOAD_ADAPTER, OUT_OF_ROTATION, READ_AHEAD, ROTATION_HEADER, RUN_HEADER
from schemas.errors import ConfigError
from schemas.events import new_label
from schemas.model.adapter_files import Adapter, Factors, write_adapter
from tests.producers.checkpoints import save_checkpoint
from tests.producers.engine.client import GENERATE, request_body

CREDENTIAL = "the-credential"
ADMIN = {"Authorization": f"Bearer {CREDENTIAL}"}
START, UPDATE, FINISH = "/start_weight_update", "/update_weights", "/finish_weight_update"


class Guarded:
    """Calls to `app` behind the middleware. Each gives its status."""

    def __init__(self, app, **settings):
        transport = httpx.ASGITransport(EngineMiddleware(app, **{"credential": CREDENTIAL, "gated": True} | settings))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://engine")

    async def admin(self, path, /, **body):
        return (await self.http.post(path, json=body, headers=ADMIN)).status_code

    async def reload(self, path):
        return await self.admin("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(path)})

    async def load_adapter(self, path):
        return await self.admin(LOAD_ADAPTER, path=str(path))

    async def label(self, label):
        return await self.admin("/update_weight_version", new_version=label)

    async def generate(self):
        return (await self.http.post(GENERATE, json=request_body(max_tokens=1))).status_code

    async def health(self):
        return (await self.http.get("/health")).status_code


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("weights"), seed=0).path


@pytest.fixture
async def start_app(weights):
    decoding = []

    def start_app():
        config = load_config(demo_config_path(), [f"model.name={weights}"])
        frontend = load_frontend(config.model, config.inference, CREDENTIAL, "both", seed=0)
        decoding.append(asyncio.create_task(frontend.scheduler.run()))
        return build_app(frontend)

    yield start_app
    for task in decoding:
        task.cancel()


@pytest.fixture
async def engine(start_app):
    return Guarded(start_app())


def answering(statuses=None):
    """Stands in for what only vLLM has, such as weight transfers. It answers 200 but for the paths in `statuses`."""

    async def app(scope, receive, send):
        await Response(status_code=(statuses or {}).get(scope["path"], 200))(scope, receive, send)

    return app


@pytest.mark.parametrize(
    "offered", [None, "", "Bearer ", CREDENTIAL, "Bearer the", f"Bearer {CREDENTIAL}x", "Bearer é"]
)
async def test_without_the_credential_only_generation_and_status_are_reached(start_app, offered):
    app = start_app()
    engine, headers = Guarded(app), {} if offered is None else {"Authorization": offered.encode()}

    statuses = {
        route.path: (await engine.http.request(min(route.methods), route.path, headers=headers)).status_code
        for route in app.routes
    }

    public = {GENERATE, "/v1/chat/completions", "/health", "/version", "/load", "/metrics", "/v1/models", "/detokenize"}
    assert {path for path, status in statuses.items() if status != 401} == public


@pytest.mark.parametrize("path", ["/a_route_of_a_later_vllm", "/health/", "/health%0A", "/v1/models/x", "/v1%2Fsleep"])
async def test_a_path_that_is_not_known_to_be_public_needs_the_credential(path):
    engine = Guarded(answering())

    assert (await engine.http.post(path)).status_code == 401
    assert await engine.admin(path) == 200


async def test_a_websocket_needs_the_credential():
    sent = asyncio.Queue()

    await EngineMiddleware(answering(), credential=CREDENTIAL)({"type": "websocket", "headers": []}, None, sent.put)

    assert sent.get_nowait() == {"type": "websocket.close"}


async def test_an_engine_is_healthy_but_generates_nothing_until_it_is_labelled(engine, weights):
    assert (await engine.health(), await engine.generate(), await engine.admin("/v1/chat/completions")) == (
        200,
        503,
        503,
    )
    assert (await engine.reload(weights), await engine.generate()) == (200, 503)
    assert (await engine.label(7), await engine.generate()) == (400, 503)
    assert (await engine.label(new_label(3)), await engine.generate()) == (200, 200)


async def test_the_model_that_an_engine_started_from_is_labelled_as_step_0_with_no_reload(engine):
    assert (await engine.label(new_label(0)), await engine.generate()) == (200, 200)


async def test_an_engine_that_drew_its_own_weights_must_load_step_0(start_app, weights):
    engine, label = Guarded(start_app(), has_step_zero=False), new_label(0)

    assert (await engine.label(label), await engine.reload(weights), await engine.label(label)) == (409, 200, 200)


@pytest.mark.parametrize("step", [1, 10])
async def test_an_engine_that_restarted_after_the_reload_refuses_the_label(start_app, weights, step):
    label = new_label(step)
    assert await Guarded(start_app()).reload(weights) == 200

    restarted = Guarded(start_app())

    assert (await restarted.label(label), await restarted.generate()) == (409, 503)
    assert (await restarted.http.get("/weight_info", headers=ADMIN)).json() == {"weight_version": "default"}
    assert (await restarted.reload(weights), await restarted.label(label), await restarted.generate()) == (
        200,
        200,
        200,
    )


async def test_one_load_earns_one_label_which_may_be_repeated(engine, weights):
    label = new_label(1)
    await engine.reload(weights)

    assert [await engine.label(each) for each in (label, label, new_label(2), new_label(0))] == [200, 200, 409, 409]


async def test_new_weights_are_not_resumed_under_the_old_label(engine, weights):
    await engine.label(new_label(0))
    await engine.admin("/pause?mode=keep")
    await engine.reload(weights)

    assert await engine.admin("/resume") == 409
    assert (await engine.label(new_label(1)), await engine.admin("/resume")) == (200, 200)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("fault", ["empty", "cut short"])
async def test_after_a_failed_reload_nothing_makes_the_engine_serve(start_app, weights, tmp_path, fault, gated):
    engine = Guarded(start_app(), gated=gated)
    await engine.label(new_label(0))
    if fault == "cut short":
        (tmp_path / "model.safetensors").write_bytes((weights / "model.safetensors").read_bytes()[:-100])

    assert await engine.reload(tmp_path) == 500

    assert (await engine.reload(weights), await engine.label(new_label(1)), await engine.admin("/resume")) == (503,) * 3
    assert (await engine.health(), await engine.generate()) == (503, 503)


async def test_an_ungated_engine_serves_at_once_and_takes_any_label(start_app):
    engine = Guarded(start_app(), gated=False)

    assert (await engine.generate(), await engine.label("mine")) == (200, 200)


async def test_a_label_waits_for_the_load_ahead_of_it_and_shares_its_fate():
    loading, fail = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/collective_rpc":
            loading.set()
            await fail.wait()
            raise MemoryError
        await answering()(scope, receive, send)

    engine = Guarded(app)
    load = asyncio.create_task(engine.reload("anywhere"))
    await loading.wait()
    label = asyncio.create_task(engine.label(new_label(0)))
    await engine.health()
    asyncio.get_running_loop().call_later(0.01, fail.set)

    with pytest.raises(MemoryError):
        await load
    assert (await label, await engine.generate()) == (503, 503)


async def test_a_transfer_is_labelled_only_once_it_has_finished():
    engine, label = Guarded(answering()), new_label(1)

    for path in (START, UPDATE):
        assert await engine.admin(path) == 200
        assert (await engine.label(label), await engine.admin("/resume"), await engine.generate()) == (409, 409, 503)
    assert await engine.admin(FINISH, weight_version=label) == 200
    assert (await engine.admin("/resume"), await engine.generate()) == (200, 200)


async def test_an_engine_that_restarted_during_a_transfer_refuses_the_rest_of_it():
    engine = Guarded(answering())

    assert (await engine.admin(UPDATE), await engine.admin(FINISH, weight_version=new_label(1))) == (409, 409)
    assert (await engine.health(), await engine.generate()) == (200, 503)


@pytest.mark.parametrize(("status", "health"), [(500, 503), (404, 200)])
async def test_a_failed_transfer_is_a_failed_load_unless_its_route_does_not_exist(status, health):
    engine = Guarded(answering({START: status}))

    assert (await engine.admin(START), await engine.health()) == (status, health)


@pytest.mark.parametrize("body", [b"", b"[1]", b"null", b"\xff", b"[" * 100_000], ids=lambda body: repr(body[:4]))
@pytest.mark.parametrize("path", ["/collective_rpc", "/update_weight_version"])
async def test_a_malformed_admin_call_is_refused_and_changes_nothing(engine, path, body):
    assert (await engine.http.post(path, content=body, headers=ADMIN)).status_code == 400
    assert (await engine.health(), await engine.generate()) == (200, 503)


async def test_a_prefill_request_of_millions_of_values_is_refused_unparsed():
    body = b'{"kv_transfer_params": {"do_remote_decode": true, "x": [%s[]]}}' % (b"[]," * 3_000_000)

    assert (await Guarded(answering(), gated=False).http.post(GENERATE, content=body)).status_code == 413


async def test_a_body_that_declares_too_much_is_refused_unread():
    engine = Guarded(answering(), gated=False)

    assert (await engine.http.post(GENERATE, headers={"Content-Length": str(MAX_BODY_BYTES + 1)})).status_code == 413


@pytest.mark.parametrize(("variable", "status"), [("1", 503), ("0", 200)])
async def test_under_vllm_the_settings_come_from_the_environment(tmp_path, monkeypatch, variable, status):
    (tmp_path / "credential").write_text(CREDENTIAL + "\n")
    monkeypatch.setenv(CREDENTIAL_FILE_VARIABLE, str(tmp_path / "credential"))
    monkeypatch.setenv(GATED_VARIABLE, variable)

    engine = Guarded(answering(), credential=None, gated=None)

    assert (await engine.admin("/pause"), await engine.generate()) == (200, status)


@pytest.mark.parametrize(
    ("file", "cause"), [(None, CREDENTIAL_FILE_VARIABLE), ("lost", "cannot read"), ("blank", "empty")]
)
def test_an_engine_does_not_start_without_a_credential(tmp_path, monkeypatch, file, cause):
    (tmp_path / "blank").write_text("\n")
    monkeypatch.delenv(CREDENTIAL_FILE_VARIABLE, raising=False)
    if file:
        monkeypatch.setenv(CREDENTIAL_FILE_VARIABLE, str(tmp_path / file))

    with pytest.raises(ConfigError, match=cause):
        EngineMiddleware(answering())


def test_the_middleware_imports_only_what_vllms_environment_has():
    script = (
        "import sys; before = set(sys.modules); import producers.middleware.guard; print(*set(sys.modules) - before)"
    )

    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    packages = {name.partition(".")[0] for name in modules if not name.startswith(("_", "cython"))}
    assert packages - sys.stdlib_module_names <= {"producers", "schemas", "numpy", "pybase64"}


@pytest.mark.parametrize("path", [START, "/collective_rpc", "/rollbus/abandon_transfer"])
async def test_an_abandoned_transfer_is_mended_only_by_a_restart(path):
    engine = Guarded(answering())
    assert (await engine.admin("/rollbus/abandon_transfer"), await engine.admin(START)) == (200, 200)

    await engine.admin(path, method="reload_weights")

    assert await engine.health() == 503


async def test_a_load_that_hangs_makes_the_engine_unhealthy(monkeypatch):
    async def app(scope, receive, send):
        await (asyncio.Future() if scope["path"] == "/collective_rpc" else answering()(scope, receive, send))

    monkeypatch.setenv(LOAD_TIMEOUT_VARIABLE, "0.01")
    engine = Guarded(app)
    load = asyncio.create_task(engine.reload("anywhere"))

    async with asyncio.timeout(60):
        while await engine.health() != 503:
            await asyncio.sleep(0.01)
    load.cancel()


def hanging(*paths):
    """An engine that never answers at `paths`."""

    async def app(scope, receive, send):
        if scope["path"] in paths:
            await asyncio.Future()
        await answering()(scope, receive, send)

    return app


@pytest.mark.parametrize("path", ["/pause", "/resume"])
async def test_so_does_a_pause_or_a_resume_that_hangs(path):
    engine = Guarded(hanging(path), load_timeout_s=0.01)
    call = asyncio.create_task(engine.admin(path))

    async with asyncio.timeout(60):
        while await engine.health() != 503:
            await asyncio.sleep(0.01)
    assert f"{path} took longer than inference.admin_timeout_s" in (await engine.http.get("/health")).text
    call.cancel()


async def test_an_engine_that_cannot_be_paused_is_unhealthy_after_three_tries():
    engine = Guarded(answering({"/pause": 500}))

    assert [(await engine.admin("/pause"), await engine.health()) for _ in range(3)] == [
        (500, 200),
        (500, 200),
        (500, 503),
    ]


@pytest.fixture
def clock(monkeypatch):
    """The time as `producers.middleware.health` sees it, in `clock.now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("producers.middleware.health.time", clock)
    monkeypatch.setenv(STALL_TIMEOUT_VARIABLE, "300")
    return clock


async def health_at(engine, clock, *times):
    statuses = []
    for clock.now in times:
        statuses.append(await engine.health())
        await asyncio.sleep(0)  # The question to the core is asked in the background.
    return statuses


@pytest.mark.parametrize(("hangs_at", "last"), [("/is_paused", 503), ("/elsewhere", 200)])
async def test_a_core_that_stays_silent_makes_the_engine_unhealthy(clock, hangs_at, last):
    assert await health_at(Guarded(hanging(hangs_at)), clock, 0, 299, 301) == [200, 200, last]


async def test_a_core_may_be_silent_while_it_loads(clock):
    engine = Guarded(hanging("/is_paused", "/collective_rpc"))
    load = asyncio.create_task(engine.reload("anywhere"))
    await asyncio.wait([load], timeout=0.01)

    assert await health_at(engine, clock, 0, 800) == [200, 200]
    load.cancel()


async def tell(engine, word, headers=ADMIN):
    return (await engine.http.get("/health", headers=headers | {ROTATION_HEADER: word})).status_code


async def test_only_the_admin_takes_an_engine_out_of_the_rotation_and_back():
    engine = Guarded(answering())

    assert await tell(engine, "out", headers={}) == 200
    assert [await tell(engine, "out"), await engine.health()] == [OUT_OF_ROTATION] * 2
    assert [await tell(engine, "in"), await engine.health()] == [200] * 2


@pytest.mark.parametrize(
    ("gated", "word", "later"), [(True, "in", OUT_OF_ROTATION), (True, "released", 200), (False, "out", 200)]
)
async def test_a_gated_engine_that_is_cut_off_from_its_admin_leaves_the_rotation(clock, gated, word, later):
    engine = Guarded(answering(), gated=gated)
    await tell(engine, word)

    assert await health_at(engine, clock, LEASE_S + 1) == [later]


def adapter_in(directory, name="model.layers.0.self_attn.q_proj.weight", inputs=64):
    factors = {name: Factors(torch.ones(2, inputs), torch.ones(64, 2))}
    write_adapter(Adapter(2, 4, factors), directory, base_name="base")
    return directory


@pytest.mark.parametrize("adapter_first", [True, False])
async def test_an_engine_never_serves_an_adapter_on_other_weights_than_its_first(
    engine, weights, tmp_path, adapter_first
):
    loads = [lambda: engine.load_adapter(adapter_in(tmp_path)), lambda: engine.reload(weights)]
    first, second = loads if adapter_first else reversed(loads)
    for step in 1, 2:
        assert [await first(), await engine.label(new_label(step)), await engine.generate()] == [200, 200, 200]

    assert [await second(), await engine.health(), await engine.generate()] == [503, 503, 503]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, "cannot read the adapter"),
        ({"inputs": 5}, "does not fit that weight"),
        ({"name": "model.norm.weight"}, "is no linear layer"),
    ],
)
async def test_an_adapter_that_does_not_suit_the_model_is_a_failed_load(engine, tmp_path, fault, message):
    path = adapter_in(tmp_path, **fault) if fault else tmp_path

    reply = await engine.http.post(LOAD_ADAPTER, json={"path": str(path)}, headers=ADMIN)

    assert message in reply.json()["error"]["message"]
    assert [reply.status_code, await engine.label(new_label(1)), await engine.health()] == [500, 503, 503]


async def test_reading_ahead_covers_the_weights_as_far_as_memory_allows_and_is_no_load(weights, monkeypatch):
    engine = Guarded(answering())
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 4096)

    async def bytes_read():
        return (await engine.http.post(READ_AHEAD, json={"path": str(weights)}, headers=ADMIN)).json()["bytes"]

    assert await bytes_read() == (weights / "model.safetensors").stat().st_size
    monkeypatch.setattr(read_ahead, "_available_bytes", lambda: 6 * 4096)
    assert await bytes_read() == 3 * 4096
    assert [await engine.label(new_label(1)), await engine.admin(READ_AHEAD)] == [409, 400]


async def test_the_engine_counts_the_requests_that_it_has_not_answered():
    arrived, answer = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        arrived.set()
        await answer.wait()
        await Response()(scope, receive, send)

    async def in_flight():
        return (await engine.http.get(ABOUT, headers=ADMIN)).json()["in_flight"]

    engine = Guarded(app, gated=False)
    request = asyncio.create_task(engine.generate())
    await arrived.wait()
    assert await in_flight() == 1
    answer.set()
    assert (await request, await in_flight()) == (200, 0)


async def test_the_admin_of_a_copy_of_the_run_is_refused_though_it_has_the_credential():
    engine = Guarded(Response(), started_with={"run": "ours"})

    for run, status in ("ours", 200), ("the copy's", 401):
        assert (await engine.http.post("/pause", headers=ADMIN | {RUN_HEADER: run})).status_code == status
    assert (await engine.http.get(ABOUT)).status_code == 401
