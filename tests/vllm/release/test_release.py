"""rollbus against vLLM 0.35's own Python. All tests are in one file, so that they share one import of vLLM."""

import asyncio
import dataclasses
import json
import os
import subprocess

import pytest

from producers.vllm.arguments import OWN_ARGUMENTS, users_arguments
from producers.vllm.command import Rank, vllm_arguments
from router.generate_wire import Request, request_body
from schemas.config.loading import load_config
from schemas.config.trainer import LoraConfig
from schemas.config.vllm import VllmConfig
from schemas.errors import ConfigError
from tests.consumers.engine_admin.fake_vllm import stand_ins
from tests.consumers.engine_admin.fleets import bring_to, labels
from tests.deploy.launching import EXAMPLES
from tests.vllm.release.cluster import ENDLESS, STUBS
from tests.waiting import eventually

pytestmark = pytest.mark.vllm
QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "num_hidden_layers": 48}
FULL_SIZE = ["single_node", "multi_node", "multi_node_llmd", "disaggregated", "disaggregated_llmd"]
GENERATE = "/inference/v1/generate"
ONE_ENGINE = ["inference.deployment.engines_per_node=1", "inference.router=None"]


@pytest.fixture
def describe(python):
    def describe(**asked):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [STUBS, EXAMPLES.parent]))}
        done = subprocess.run(
            [python, STUBS / "describe.py"], input=json.dumps(asked), env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout.splitlines()[-1])
        assert found["version"].startswith("0.35.")
        return found

    return describe


def test_the_parser_takes_the_first_and_last_rank_of_every_example(describe):
    commands, expected = [], []
    for name, backend in zip(FULL_SIZE, ["sparse_disk", "nccl", "filesystem", "nccl", "filesystem"], strict=True):
        settings = [f"inference.weight_transfer={backend}", "inference.routed_experts_replay_max_blocks=4096"]
        config = load_config(EXAMPLES / "slurm" / f"{name}.toml", settings)
        slots, parallel = config.inference.deployment.slots, config.inference.parallel
        for number in 0, len(slots) - 1:
            rank = Rank(
                number=number,
                role=slots[number].role,
                host="127.0.0.1",
                port=8100,
                address="127.0.0.1",
                group_address="127.0.0.1",
                group_port=9000,
                gpu_memory=0.9,
            )
            commands.append(
                vllm_arguments(
                    config.inference,
                    config.model,
                    rank,
                    "/model",
                    QWEN,
                    with_routes=config.with_routes,
                    with_sampling_mask=True,
                    adapter=LoraConfig(rank=4, targets=("*.experts",)) if backend == "filesystem" else None,
                )
            )
            expected.append(
                {
                    "tensor_parallel_size": parallel.tensor,
                    "data_parallel_rank": number % parallel.data if parallel.data > 1 else None,
                    "gpu_memory_utilization": 0.9,
                    "logprobs_mode": "processed_logprobs",
                    "enable_return_routed_experts": True,
                    "return_sampling_mask": True,
                    "enable_mixed_moe_lora_format": backend == "filesystem",
                }
            )

    parsed = describe(commands=commands)["commands"]

    assert [{name: each[name] for name in expected[0]} for each in parsed] == expected


def test_the_guard_on_arguments_refuses_each_spelling_of_rollbuss_own_and_no_other_flag(describe):
    flags = [flag.removeprefix("--").replace("-", "_") for flag in describe()["flags"]]

    def is_refused(name):
        try:
            users_arguments(VllmConfig(args={name: 2}), "both")
        except ConfigError:
            return True
        return False

    guarded = [flag for flag in flags if flag.removeprefix("no_") in OWN_ARGUMENTS]
    assert set(OWN_ARGUMENTS) <= set(flags)
    assert [flag for flag in flags if is_refused(flag)] == guarded
    abbreviations = {flag[:length] for flag in guarded for length in range(1, len(flag))} - set(flags)
    assert [each for each in abbreviations if not is_refused(each)] == []


def test_the_request_model_keeps_every_sampling_field(describe):
    requests = [Request([1], 9, 0.7, routes_from=1, n=4), Request([1], 9, 1.0, top_p=0.9, top_k=20, stop=("a", "b"))]
    bodies = json.loads(json.dumps([request_body(request, routes=True) for request in requests]))

    assert describe(bodies=bodies)["bodies"] == [body["sampling_params"] for body in bodies]
    assert [body["sampling_params"].get("detokenize") for body in bodies] == [False, None]


def test_the_stand_ins_of_the_transfer_classes_have_their_fields(describe):
    kinds = {name: kind for name, kind in vars(stand_ins).items() if dataclasses.is_dataclass(kind)}

    assert len(kinds) == 8
    assert describe(classes=list(kinds))["classes"] == {
        name: [[each.name, each.kw_only] for each in dataclasses.fields(kind)] for name, kind in kinds.items()
    }


def sampled(completion):
    """Each label of a reply, with the tokens that it covers."""
    return [(span.version, set(completion.tokens[span.start : span.end])) for span in completion.versions]


async def assert_every_engine_serves(engines, weights, token):
    for engine in engines.engines:
        async with engines.client(engine.url) as generate:
            assert sampled(await generate(3)) == [(weights.label, {token})]


async def test_data_parallel_ranks_that_come_up_seconds_apart_serve_and_take_updates(cluster):
    group = cluster("inference.parallel.data=2", "inference.weight_transfer=nccl")
    first, second = group.engines
    (group.wires / f"late-{second.name}").touch()
    async with group.admin() as fleet:
        fleet.want(group.weights(0), paused=False)
        for engine in group.engines:
            group.start(engine.name)
        await group.wait_for_status(first.url, 423)
        await asyncio.sleep(2)  # The skew itself, in which the admin polls the first rank several times.
        assert (await group.call(first.url, "/is_paused")).json() == {"is_paused": False}
        assert labels(fleet) == [None, None]

        (group.wires / f"late-{second.name}").unlink()
        await bring_to(fleet, group.weights(0))
        await assert_every_engine_serves(group, group.weights(0), 0)
        async with group.client(first.url) as generate:
            in_flight = generate(ENDLESS)  # One rank is busy and one idle, so they meet in dummy batches.
            await group.wait_for_requests(first, running=1)
            for step in 1, 2:
                await bring_to(fleet, group.weights(step))
                await assert_every_engine_serves(group, group.weights(step), step)
            await group.call(first.url, "/abort_requests", "POST", json={})

            assert sampled(await in_flight) == [(group.weights(step).label, {step}) for step in range(3)]
    assert len(list(group.wires.glob("broadcast-*"))) == 2


async def test_every_request_gets_the_newest_adapter_also_in_flight_and_it_is_read_once(cluster):
    one = cluster(*ONE_ENGINE, "trainer.lora.rank=4")
    adapters = [dataclasses.replace(one.weights(step), is_adapter=True) for step in (1, 2, 3)]
    await one.start_all()
    async with one.admin() as fleet, one.client() as generate:
        await bring_to(fleet, adapters[0])
        in_flight = generate(ENDLESS)
        await one.wait_for_requests(one.engines[0], running=1)
        for token, adapter in enumerate(adapters, 1):
            await bring_to(fleet, adapter)
            assert sampled(await generate(3)) == [(adapter.label, {token})]
        assert len(list(one.wires.glob("adapter-read-*"))) == 3

        (one.wires / "drop-adapters").touch()
        body = {"token_ids": [1], "sampling_params": {"max_tokens": 3}}
        named = await one.call(one.url, GENERATE, "POST", json=body | {"model": one.config.model.name})
        assert named.json()["choices"][0]["token_ids"] == [3, 3, 3]
        assert (await one.call(one.url, GENERATE, "POST", json=body | {"model": "another"})).status_code == 404
        await one.call(one.url, "/abort_requests", "POST", json={})

        assert sampled(await in_flight) == [(each.label, {token}) for token, each in enumerate(adapters, 1)]


async def test_an_overfull_decode_engine_takes_an_update_and_frees_prefill(cluster):
    pair = cluster("inference.deployment.type=disaggregated", "inference.max_num_seqs=8")
    _, decode = pair.engines
    await pair.start_all()

    async def overfill(generate):
        """Eight requests run, four wait with KV that they have pulled, and two wait while prefill holds theirs."""
        (pair.wires / "hold-pulls").touch()
        before = len(list(pair.wires.glob("read-*")))
        requests = [generate(ENDLESS) for _ in range(12)]
        await eventually(lambda: len(list(pair.wires.glob("read-*"))) == before + 12, 120)
        (pair.wires / "hold-pulls").unlink()
        await pair.wait_for_requests(decode, running=8, waiting=4)
        requests += [generate(ENDLESS) for _ in range(2)]
        await pair.wait_for_requests(decode, running=8, waiting=6)
        return requests

    async with pair.admin() as fleet, pair.client() as generate:
        await bring_to(fleet, pair.weights(0))
        requests = await overfill(generate)

        await bring_to(fleet, pair.weights(1))

        assert {each.finish_reason for each in await asyncio.gather(*requests)} == {"abort"}
        assert len(list(pair.wires.glob("declined-*"))) == 2
        assert sampled(await generate(3)) == [(pair.weights(1).label, {1})]

        # What `keep` does in that state, which is why decode engines abort. The admin gets out of that too.
        await overfill(generate)
        fleet.want(None, paused=False)
        assert (await pair.call(decode.url, "/pause?mode=keep&clear_cache=true", "POST")).status_code == 500
        await bring_to(fleet, pair.weights(2))
        assert sampled(await generate(3)) == [(pair.weights(2).label, {2})]

        # A prompt that prefill computed before an update.
        leg = {"token_ids": [1] * 40, "sampling_params": {"max_tokens": 1}}
        reply = await pair.call(
            pair.engines[0].url, GENERATE, "POST", json=leg | {"kv_transfer_params": {"do_remote_decode": True}}
        )
        offer = reply.json()["kv_transfer_params"]
        assert offer["prefill_weight_version"] == pair.weights(2).label
        for label, is_read in (pair.weights(1).label, False), (pair.weights(2).label, True):
            body = leg | {"kv_transfer_params": offer | {"prefill_weight_version": label}}
            assert (await pair.call(decode.url, GENERATE, "POST", json=body)).status_code == 200
            assert (pair.wires / f"read-{offer['remote_request_id']}").exists() == is_read


async def test_an_engine_takes_deltas_and_reports_a_core_that_hangs(cluster):
    single = cluster(*ONE_ENGINE, "inference.weight_transfer=sparse_disk", "inference.stall_timeout_s=3")
    [engine] = single.engines
    await single.start_all()
    async with single.admin() as fleet, single.client() as generate:
        for step in 1, 2, 4:
            await bring_to(fleet, single.weights(step))
            assert sampled(await generate(3)) == [(single.weights(step).label, {step})]
        assert len(list(single.run_dir.weight_patches.iterdir())) == 2  # Of steps 3 and 4.

        (single.wires / f"hang-{engine.name}").touch()
        generate(3)

        await single.wait_for_status(engine.url, 503)
        await eventually(lambda: "inference.stall_timeout_s" in (fleet.states()[0].problem or ""))
