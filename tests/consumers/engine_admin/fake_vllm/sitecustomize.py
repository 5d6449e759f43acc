"""Stands in for vLLM's sending classes, whose NCCL needs a GPU. They make their calls in the order that vLLM's do."""

import json
import os
import sys
import time
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace


class Sender:
    def __init__(self, info, client, source=None):
        self.info, self.client, self.source, self.version = info, client, source, 0
        client.init_weight_transfer_engine(vars(info) | ({"rank_offset": 1} if source else {}))

    def publish(self, patches):
        self.version += 1
        changes = {patch.name: [patch.indices.tolist(), patch.values.tolist()] for patch in patches}
        with Path(self.info.patch_dir, str(self.version)).open("x") as file:
            json.dump(changes, file)

    def send_weights(self):
        self.client.start_weight_update()
        if os.environ.get("SENDER") == "hangs":
            time.sleep(300)
        if self.source:
            self.client.update_weights({name: tensor.tolist() for name, tensor in self.source.iter_full()})
        else:
            patches = {path.name: json.loads(path.read_text()) for path in Path(self.info.patch_dir).iterdir()}
            self.client.update_weights({"version": self.version, "patches": patches})
        self.client.finish_weight_update()


MODULES = {
    "base": {"WeightSource": object, "ParamMeta": namedtuple("ParamMeta", "name dtype shape")},
    "factory": {"WeightTransferTrainerFactory": SimpleNamespace(trainer_init=Sender)},
    "nccl_engine": {"NCCLTrainerInitInfo": SimpleNamespace},
    "sparse_disk_engine": {"SparseDiskTrainerInitInfo": SimpleNamespace},
    "sparse_nccl_engine": {"SparseWeightPatch": SimpleNamespace},
}
for name, members in MODULES.items():
    absent = os.environ.get("SENDER") == "is old" and name == "sparse_disk_engine"
    sys.modules[f"vllm.distributed.weight_transfer.{name}"] = (
        None if absent else SimpleNamespace(__spec__=None, **members)
    )
