"""Writing the published model: the base model's directory with new values, for engines to reload and users to keep."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from transformers import PreTrainedModel

from consumers.trainer.client.divergence import Diverged
from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.modeling.lora import has_adapter, merge_adapter, plain_name
from consumers.trainer.parallel import Axis, ParallelDims, full_tensor
from consumers.trainer.state.base_weights import BaseWeights, Tensors
from consumers.trainer.state.file_plan import WeightFile, plan_files
from consumers.trainer.state.finite import has_finite_weights
from consumers.trainer.state.weight_files import HostCopy, write_file, write_index
from schemas.config.model import ModelConfig
from schemas.errors import ModelError
from schemas.model.carried_files import read_carried
from schemas.model.hf_config import Settings
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.checksums import Checksums, hash_files

log = logging.getLogger("rollbus.trainer")


class Exporter:
    """Writes `model`'s current weights as a Hugging Face directory, which engines and `from_pretrained` can load.

    `base` is `config.model`. The directory gets that model's config, tokenizer and tensor names. Weights go in files of
    about `file_bytes` each. The ranks divide the files among themselves, and a rank's device holds one file's tensors
    at a time. Leave `dims` unset, and the ranks are those of torch's default process group, if there is one.

    With a `frozen_directory`, such as `session.run_dir.frozen_weights`, `snapshot` writes the parameters that are not
    trained only once, to that directory, and hard-links to them afterwards.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        base: ModelConfig,
        dims: ParallelDims | None = None,
        file_bytes: int = 4 << 30,
        *,
        frozen_directory: Path | None = None,
    ) -> None:
        self._model = model
        self._world = dims.world if dims else _default_world()
        named = model.state_dict(keep_vars=True)
        self._own_names = {plain: name for name in named if (plain := plain_name(name))}
        state = {plain: named[name] for plain, name in self._own_names.items()}
        if self._world.index == 0 and not Path(base.source).exists():
            load_tokenizer(base)  # Where no launcher has downloaded the model, this brings the tokenizer's files.
        directory, dtype = Path(base.directory), _main_dtype(state)
        try:
            config = json.loads((directory / "config.json").read_bytes())
            self._base = BaseWeights(model, state, dtype, directory, config)
            self._other_files = read_carried(directory) if self._world.index == 0 else {}
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the model {base.name}: {error}") from None
        published = config if self._base.keeps_precision else _published_config(config, dtype)
        if published != config:
            self._other_files["config.json"] = json.dumps(published, indent=2).encode() + b"\n"

        sizes = {name: state[name].nbytes for name in self._base.held}
        frozen = {name for name in sizes if self._is_frozen(name, state[name])} if frozen_directory else None
        self._changing, self._frozen = plan_files(sizes, frozen, self._base, file_bytes, self._world.size)
        self._frozen_directory = frozen_directory
        self._unwritten_frozen: dict[WeightFile, Tensors] | None = None
        """This rank's frozen files, from the first snapshot until they are written."""
        self._spare_copies: list[dict[WeightFile, HostCopy]] = []
        """The memory of snapshots that have been written, for later ones to use again."""
        self._frozen_checksums: Checksums = {}
        self._can_link = True

    def save(self, directory: Path) -> None:
        """Write the model to `directory`. Every rank must call it. Pass it to `TrainerSession.publish_weights`.

        Raises `RunError` if the trained weights are not finite.
        """
        if self._world.any_rank(not has_finite_weights(self._model)):
            raise Diverged("the weights that were to be published are not finite")
        directory.mkdir(parents=True, exist_ok=True)
        for file, tensors in self._gather(self._changing + self._frozen):
            write_file(file, _on_host(tensors), self._base, directory)
        self._world.barrier()
        if self._world.index == 0:
            self._write_other_files(directory)

    def snapshot(self) -> Snapshot:
        """Copy this rank's share of the weights to host memory, for a background thread to write.

        Every rank must call it. Pass it to `TrainerSession.publish_snapshot`.
        """
        if self._unwritten_frozen is None:
            self._unwritten_frozen = {file: _on_host(tensors) for file, tensors in self._gather(self._frozen)}
        copies = self._spare_copies.pop() if self._spare_copies else {}
        for file, tensors in self._gather(self._changing):
            if file not in copies:
                copies[file] = HostCopy(file, tensors, self._base)
            copies[file].fill(tensors)
        return Snapshot(partial(self._write_snapshot, copies), self._write_other_files, self._own_checksums)

    def _is_frozen(self, plain: str, tensor: torch.Tensor) -> bool:
        """Whether no step changes what is published of a tensor. A buffer may change, as may a weight's adapter."""
        is_fixed = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        return is_fixed and not has_adapter(self._model, self._own_names[plain])

    def _gather(self, files: list[WeightFile]) -> Iterator[tuple[WeightFile, Tensors]]:
        """Yield each of this rank's files, with its whole tensors on the device until the next is asked for.

        In one turn the ranks gather a file for each of them. They then copy to the host side by side, which they could
        not do between two collectives.
        """
        state, world = self._model.state_dict(keep_vars=True), self._world
        for first in range(0, len(files), world.size):
            turn = files[first : first + world.size]
            own: Tensors = {}
            for writer, file in enumerate(turn):
                for plain in file.held:
                    name = self._own_names[plain]
                    gathered = full_tensor(state[name])
                    if writer == world.index:
                        own[plain] = merge_adapter(self._model, name, gathered)
            if world.index < len(turn):
                yield turn[world.index], own
                own.clear()

    def _write_snapshot(self, copies: dict[WeightFile, HostCopy], directory: Path) -> None:
        for copy in copies.values():
            copy.write(directory)
        self._spare_copies.append(copies)
        if self._frozen_directory is None:
            return
        while self._unwritten_frozen:
            self._frozen_directory.mkdir(parents=True, exist_ok=True)
            file, tensors = self._unwritten_frozen.popitem()
            write_file(file, tensors, self._base, self._frozen_directory)
            self._frozen_checksums |= hash_files(self._frozen_directory, [file.name])
        for file in self._frozen[self._world.index :: self._world.size]:
            self._link_or_copy(self._frozen_directory / file.name, directory / file.name)

    def _own_checksums(self, directory: Path) -> Checksums:
        """Hash the files that this rank has written. A frozen one was hashed once, so later damage to it still shows."""
        own = self._changing[self._world.index :: self._world.size]
        return hash_files(directory, [file.name for file in own]) | self._frozen_checksums

    def _link_or_copy(self, source: Path, target: Path) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            shutil.copyfile(source, target)
            if self._can_link:
                log.warning("frozen weights are copied at each step: no hard link to %s (%s)", source, error.strerror)
            self._can_link = False

    def _write_other_files(self, directory: Path) -> None:
        """Add all but the weights. These files are never links, so that editing one model's changes no other's."""
        for name, content in self._other_files.items():
            if "/" in name:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        files = self._changing + self._frozen
        if len(files) > 1:
            write_index(files, directory)


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _default_world() -> Axis:
    if dist.is_initialized():
        return Axis(dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
    return ParallelDims.single_process().world


def _main_dtype(state: Tensors) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in state.values():
        counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0]


def _published_config(config: Settings, dtype: torch.dtype) -> Settings:
    """Return the base's config, with the dtype of the published weights and no claim that they are quantised."""
    name = str(dtype).removeprefix("torch.")

    def corrected(part: Settings) -> Settings:
        kept = {key: value for key, value in part.items() if not (key == "quantization_config" and value)}
        return kept | {key: name for key in ("dtype", "torch_dtype") if part.get(key)}

    published = corrected(config)
    if config.get("text_config"):
        published["text_config"] = corrected(config["text_config"])
    if not config.get("torch_dtype"):
        published["dtype"] = name
    return published
