"""Drives one of vLLM's own sending classes, in vLLM's environment and a process that the admin can always kill.

It reads published weights from their directory. Each line on stdin is a command. Each line on stdout is a call for the
admin to make on every engine, which it confirms with a line, or else the command's result.
"""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

_PACKAGE = "vllm.distributed.weight_transfer"
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Admin:
    """The client that vLLM's sending classes expect."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # vLLM and NCCL log to stdout.

    def tell(self, **message: Any) -> None:
        print(json.dumps(message), file=self._out, flush=True)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._call("/start_weight_update", None)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("/finish_weight_update", {})

    def _call(self, path: str, body: object) -> None:
        self.tell(path=path, body=body)
        if not sys.stdin.readline():
            os._exit(1)


def _vllm(module: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{module}")


def _open_tensors(directory: str) -> dict[str, Any]:
    """By name, the file that has each tensor."""
    files = [safe_open(path, "pt") for path in sorted(Path(directory).glob("*.safetensors"))]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118


class _Nccl:
    def __init__(self, admin: _Admin, *, address: str, port: int, receivers: int, **_: object) -> None:
        base, self._admin, self._engine = _vllm("base"), admin, None
        self._info = _vllm("nccl_engine").NCCLTrainerInitInfo(
            master_address=address, master_port=port, world_size=1 + receivers, rank=0
        )

        class Source(base.WeightSource):  # type: ignore[misc, name-defined]
            tensors: dict[str, Any]

            @cached_property
            def metadata(self) -> list[Any]:
                mapped = ((name, file.get_tensor(name)) for name, file in self.tensors.items())
                return [base.ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in mapped]

            def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
                device = "cuda" if torch.cuda.is_available() else "cpu"
                return ((meta.name, self.tensors[meta.name].get_tensor(meta.name).to(device)) for meta in self.metadata)

        self._source = Source()

    def prepare(self, *, path: str, **_: object) -> None:
        self._source.tensors = _open_tensors(path)
        if self._engine is None:
            factory = _vllm("factory").WeightTransferTrainerFactory
            self._engine = factory.trainer_init(self._info, client=self._admin, source=self._source)

    def send(self) -> None:
        assert self._engine
        self._engine.send_weights()


class _SparseDisk:
    """A patch's version is its step. Engines keep the base version of their first handshake, so that is always 0."""

    def __init__(self, admin: _Admin, *, patches: str, **_: object) -> None:
        self._patches = Path(patches)
        info = _vllm("sparse_disk_engine").SparseDiskTrainerInitInfo(patch_dir=patches, base_version=0, rank=0)
        self._engine = _vllm("factory").WeightTransferTrainerFactory.trainer_init(info, client=admin)

    def prepare(self, *, path: str, step: int, previous: str) -> None:
        while self._engine.version < step - 1:
            self._engine.publish([])
        self._engine.publish(_differences(_open_tensors(previous), _open_tensors(path)))

    def send(self) -> None:
        self._engine.send_weights()
        for applied in self._patches.iterdir():
            applied.unlink()


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Any]:
    patch = _vllm("sparse_nccl_engine").SparseWeightPatch
    for name, file in new.items():
        tensor = file.get_tensor(name)
        bits = _BITS[tensor.element_size()]
        changed = (tensor.flatten().view(bits) != old[name].get_tensor(name).flatten().view(bits)).nonzero()[:, 0]
        if len(changed):
            yield patch(name=name, indices=changed, values=tensor.flatten()[changed], full_shape=tuple(tensor.shape))


def main() -> None:
    admin = _Admin()
    backend: Any = None
    for line in sys.stdin:
        command = json.loads(line)
        try:
            if backend is None:
                backend = {"nccl": _Nccl, "sparse_disk": _SparseDisk}[command.pop("do")](admin, **command)
            else:
                getattr(backend, command.pop("do"))(**command)
        except Exception as error:
            traceback.print_exc()
            admin.tell(
                error=f"{type(error).__name__}: {error}", lacking=isinstance(error, ImportError | AttributeError)
            )
            break
        admin.tell()
    os._exit(0)  # A failed broadcast leaves a thread that would keep the process.


if __name__ == "__main__":
    main()
