"""Loading a Hugging Face checkpoint into a live model, one tensor at a time, so that there is never a second copy of it."""

import copy
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from schemas.errors import ModelError


class WeightLoader:
    """Checkpoints name each expert's tensors, which transformers fuses in memory; its own converters bridge the two."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._tensors = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._destinations: dict[str, tuple[str, str | None]] = {}

    def load(self, directory: Path) -> None:
        """Any error may leave the model with a mixture of old and new weights."""
        written = set()
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in _shards(directory)]
            file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
            for target, names in self._by_target(sorted(file_of, key=dot_natural_key)).items():
                stored = {name: file_of[name].get_tensor(name) for name in names}
                for name, tensor in self._convert(target, stored).items():
                    self._write(name, tensor, directory)
                    written.add(self._tensors[name].data_ptr())
        # By address, because a checkpoint holds tied tensors once.
        if missing := [
            name for name, tensor in self._tensors.items() if tensor.numel() and tensor.data_ptr() not in written
        ]:
            raise ModelError(f"{directory} lacks {len(missing)} of the model's tensors, such as {missing[0]}")

    def _by_target(self, names: list[str]) -> dict[str, list[str]]:
        """The stored tensors that make up each of the model's. Those that it has no use for are left out."""
        groups = defaultdict(list)
        for name in names:
            if name not in self._destinations:
                self._destinations[name] = self._destination(name)
            groups[self._destinations[name][0]].append(name)
        return {target: members for target, members in groups.items() if target in self._tensors}

    def _destination(self, name: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._tensors)
        return (name, None) if target not in self._tensors else (target, pattern)

    def _convert(self, target: str, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        patterns = {name: pattern for name in stored if (pattern := self._destinations[name][1]) is not None}
        if not patterns:
            return {target: next(iter(stored.values()))}
        converter = copy.deepcopy(self._converter_of[next(iter(patterns.values()))])
        for name, pattern in patterns.items():
            # Annotated as a future, though the converter takes a ready tensor too.
            converter.add_tensor(target, name, pattern, cast(Any, stored[name]))
        try:
            converted = converter.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"the parts of {target} are incomplete or do not fit together: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _write(self, name: str, tensor: torch.Tensor, directory: Path) -> None:
        own = self._tensors[name]
        if tensor.shape != own.shape:
            raise ModelError(f"{name} is {list(tensor.shape)} in {directory} and {list(own.shape)} in the model")
        own.copy_(tensor)


def _shards(directory: Path) -> list[Path]:
    index = directory / "model.safetensors.index.json"
    if index.exists():
        return [directory / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    if shards := sorted(directory.glob("*.safetensors")):
        return shards
    raise ModelError(f"cannot find any model weights in {directory}")
