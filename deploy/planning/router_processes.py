"""The processes behind the one URL: vllm-router, or llm-d's three programs."""

import json
from collections.abc import Iterator, Mapping

from deploy.planning.probes import HttpProbe, Probe, TcpProbe
from deploy.planning.process_spec import Lifetime, ProcessSpec
from deploy.planning.topology import LOOPBACK, Placement, RouterPlace
from router import llmd
from router.envoy import envoy_command, envoy_config
from router.vllm_router import LIVENESS_PATH, ROUTER_ENV, router_command
from schemas.config.inference import InferenceConfig
from schemas.config.routers import LlmdConfig, VllmRouterConfig
from schemas.runtime.live import EngineAddress
from schemas.runtime.run_dir import RunDir


def plan_router(
    inference: InferenceConfig,
    run_dir: RunDir,
    placement: Placement,
    engines: Mapping[str, Probe],
    startup_timeout_s: float,
) -> list[ProcessSpec]:
    router, place = inference.router, placement.router
    if place is None or router == "None":
        return []
    if isinstance(router, LlmdConfig):
        sidecars = list(_sidecars(router, placement))
        after = {**engines, **{spec.name: spec.probe for spec in sidecars}}
        picker = _picker(router, run_dir, placement, place, after)
        return [*sidecars, picker, _envoy(router, run_dir, place, picker)]
    return [_vllm_router(router, startup_timeout_s, placement, place, engines)]


def _vllm_router(
    router: VllmRouterConfig, timeout_s: float, placement: Placement, place: RouterPlace, after: Mapping[str, Probe]
) -> ProcessSpec:
    listener = place.listener
    command = router_command(
        router,
        placement.addresses.engines,
        host=listener.host,
        port=listener.port,
        metrics_port=place.metrics_port,
        startup_timeout_s=timeout_s,
    )
    return ProcessSpec(
        name="router",
        role="router",
        node=listener.node.name,
        command=command,
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=HttpProbe(listener.url + LIVENESS_PATH),
        after=after,
        env=ROUTER_ENV,
        url=listener.url,
    )


def _sidecars(router: LlmdConfig, placement: Placement) -> Iterator[ProcessSpec]:
    for engine in placement.engines:
        if sidecar := engine.sidecar:
            yield ProcessSpec(
                name=f"sidecar-{engine.rank}",
                role="router",
                node=sidecar.node.name,
                command=llmd.sidecar_command(router, port=sidecar.port, engine_port=engine.listener.port),
                lifetime=Lifetime.UNTIL_STOPPED,
                probe=TcpProbe(sidecar.host, sidecar.port),
                written_in_go=True,
            )


def _picker(
    router: LlmdConfig, run_dir: RunDir, placement: Placement, place: RouterPlace, after: Mapping[str, Probe]
) -> ProcessSpec:
    targets = [
        EngineAddress(each.address.name, (each.sidecar or each.listener).url, each.role) for each in placement.engines
    ]
    endpoints, config = run_dir.llmd_file("endpoints"), run_dir.llmd_file("picker")
    files = {
        endpoints: llmd.endpoint_list(targets),
        config: llmd.picker_config(router, endpoints, disaggregated=targets[0].role != "both"),
    }
    port, health_port = place.picker_ports
    return ProcessSpec(
        name="picker",
        role="router",
        node=place.listener.node.name,
        command=llmd.picker_command(
            router, config, port=port, health_port=health_port, metrics_port=place.metrics_port
        ),
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=TcpProbe(LOOPBACK, port),
        after=after,
        written_in_go=True,
        files={path: json.dumps(content, indent=2) for path, content in files.items()},
    )


def _envoy(router: LlmdConfig, run_dir: RunDir, place: RouterPlace, picker: ProcessSpec) -> ProcessSpec:
    listener, config = place.listener, run_dir.llmd_file("envoy")
    content = envoy_config(listener.host, listener.port, picker_port=place.picker_ports[0])
    return ProcessSpec(
        name="router",
        role="router",
        node=listener.node.name,
        command=envoy_command(router.envoy, config),
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=HttpProbe(listener.url + LIVENESS_PATH),
        after={picker.name: picker.probe},
        url=listener.url,
        files={config: json.dumps(content, indent=2)},
    )
