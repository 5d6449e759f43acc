"""What the nodes of one attempt of a job tell each other and its head, through a directory that all can see."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from deploy.multinode.layout import place_job
from deploy.planning.topology import Node, Placement
from schemas.config.run import RunConfig
from schemas.runtime.files import write_atomically
from schemas.runtime.live import ProcessEntry
from schemas.runtime.mode import RunMode


class NodeReport(msgspec.Struct, kw_only=True):
    node: Node
    ports: list[int] = []
    """The ports that the node has claimed, in the order in which placing asks for them."""
    processes: list[ProcessEntry] = []
    starting: dict[str, str] | None = None
    """The processes that are not healthy yet. None before it has any."""
    finished: bool = False
    signalled: bool = False
    """Whether its task has got SIGTERM. Its processes run on until the head has its checkpoint."""
    failure: str | None = None
    exit_code: int = 0


class Rendezvous:
    """The shared directory in which the head lists the nodes, and each agent posts its `NodeReport`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._reports: dict[str, NodeReport] = {}

    def write_addresses(self, addresses: dict[str, str]) -> None:
        write_atomically(self.directory / "addresses", msgspec.json.encode(addresses))

    def read_addresses(self) -> dict[str, str]:
        """Read each node's address, by name and in the job's order."""
        return msgspec.json.decode((self.directory / "addresses").read_bytes(), type=dict[str, str])

    def post(self, report: NodeReport) -> None:
        write_atomically(self.directory / f"{report.node.name}.json", msgspec.json.encode(report))

    def reports(self) -> dict[str, NodeReport]:
        # Listed, not looked up by name: NFS would remember that a name was missing.
        with suppress(OSError):  # NFS may fail a read of a file that is being replaced.
            for path in self.directory.glob("[!.]*.json"):
                self._reports[path.stem] = msgspec.json.decode(path.read_bytes(), type=NodeReport)
        return dict(self._reports)


def agreed_placement(config: RunConfig, mode: RunMode, reports: Sequence[NodeReport]) -> Placement:
    """Compute the placement from every node's report, in the job's order. The head and all agents get the same one."""
    ports = {report.node.name: iter(report.ports) for report in reports}
    return place_job(config, mode, [each.node for each in reports], lambda listener, _: next(ports[listener.node.name]))
