"""Config of a deployment's shape: how many engines there are, in which roles, on which nodes."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import model_validator

from schemas.config.section import PerCluster, PerNode, Section, refuse_moved

EngineRole = Literal["both", "prefill", "decode"]
MAX_ENGINES = 16384


class EngineSlot(NamedTuple):
    role: EngineRole
    node: int
    """Among the inference nodes. Each replica has its prefill nodes, and then its decode nodes."""


class DeploymentConfig(Section):
    type: Literal["single_node", "multi_node", "disaggregated"] = "single_node"
    """`single_node` runs all engines on one node, and `multi_node` on several. `disaggregated` runs prefill and decode on separate engines."""
    engines_per_node: PerNode = 1
    """For `single_node` and `multi_node`: the number of engines on each inference node."""
    nodes: PerCluster = 2
    """For `multi_node`: the number of inference nodes."""
    replicas: PerCluster = 1
    """For `disaggregated`: the number of replicas behind the router. Each replica has its own prefill nodes and decode nodes."""
    prefill_nodes: PerCluster = 1
    """For `disaggregated`: prefill nodes in each replica."""
    decode_nodes: PerCluster = 1
    """For `disaggregated`: decode nodes in each replica."""
    prefill_engines: PerNode = 1
    """For `disaggregated`: engines on each prefill node."""
    decode_engines: PerNode = 1
    """For `disaggregated`: engines on each decode node."""

    @model_validator(mode="before")
    @classmethod
    def _the_router_is_the_same_for_every_shape(cls, table: Any) -> Any:
        moved = {"router": "inference.router", "backend_port": "inference.backend_port"}
        return refuse_moved(table, "inference.deployment", moved)

    @model_validator(mode="after")
    def _keys_belong_to_the_shape(self) -> Self:
        for key in self.model_dump(exclude_defaults=True, exclude={"type", "engines_per_node"}):
            if self.type != (shape := "multi_node" if key == "nodes" else "disaggregated"):
                raise ValueError(f'{key} needs type = "{shape}"')
        return self

    @model_validator(mode="after")
    def _the_engines_can_be_listed(self) -> Self:
        if self.type == "disaggregated":
            in_a_replica = self.prefill_nodes * self.prefill_engines + self.decode_nodes * self.decode_engines
            engines = self.replicas * in_a_replica
        else:
            engines = self.engines_per_node * (self.nodes if self.type == "multi_node" else 1)
        if engines > MAX_ENGINES:
            raise ValueError(f"that makes {engines} engines, and a deployment has at most {MAX_ENGINES}")
        return self

    @property
    def slots(self) -> list[EngineSlot]:
        """Every engine, by rank."""
        nodes: list[tuple[EngineRole, int]]
        if self.type == "disaggregated":
            nodes = [("prefill", self.prefill_engines)] * self.prefill_nodes
            nodes += [("decode", self.decode_engines)] * self.decode_nodes
            nodes *= self.replicas
        else:
            nodes = [("both", self.engines_per_node)] * (self.nodes if self.type == "multi_node" else 1)
        return [EngineSlot(role, node) for node, (role, engines) in enumerate(nodes) for _ in range(engines)]

    @property
    def node_count(self) -> int:
        return self.slots[-1].node + 1

    @property
    def fits_one_machine(self) -> bool:
        """Whether one machine can run it. A single prefill node and a single decode node may be the same machine."""
        return self.node_count <= (2 if self.type == "disaggregated" else 1)
