"""What a LoRA run publishes: the adapter in peft's format, and beside it the plain model where one is needed."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.modeling.lora import adapted_weights
from consumers.trainer.parallel import ParallelDims
from consumers.trainer.state.export import Exporter
from schemas.config.run import RunConfig
from schemas.config.trainer import LoraConfig
from schemas.model.adapter_files import Adapter, Factors, write_adapter
from schemas.model.lora_serving import ADAPTER_DIRECTORY, serves_adapter


class AdapterExporter:
    """Writes the adapter of `model` into a subdirectory of a step's weights. Rank 0 has it whole, and does so alone."""

    def __init__(self, model: nn.Module, config: LoraConfig, base_name: str, dims: ParallelDims) -> None:
        self._factors = adapted_weights(model)
        self._config = config
        self._base_name = base_name
        self._writes = dims.world.index == 0

    def snapshot(self, beside: Snapshot | None = None) -> Snapshot:
        """Copy the adapter to the host, as the trainer scores with it. The result also writes what `beside` does."""
        factors = {
            name: Factors(*(each.detach().to("cpu", copy=True) for each in live))
            for name, live in (self._factors.items() if self._writes else ())
        }
        adapter = Adapter(self._config.rank, self._config.alpha, factors)

        def write(directory: Path) -> None:
            if beside:
                beside.write(directory)
            if self._writes:
                write_adapter(adapter, directory / ADAPTER_DIRECTORY, base_name=self._base_name)

        return replace(beside, write=write) if beside else Snapshot(write)


class LoraExporter:
    """Chooses what a step's weights hold. They always have the adapter, and the plain model if anybody needs that."""

    def __init__(self, model: nn.Module, config: RunConfig, dims: ParallelDims, plain: Exporter) -> None:
        assert config.trainer.lora
        self.serves_adapter = serves_adapter(config)
        self._adapter = AdapterExporter(model, config.trainer.lora, config.model.name, dims)
        self._plain = plain

    def snapshot(self, step: int, last_step: int, config: RunConfig) -> Snapshot:
        """Copy the weights of `step`, which has `config`, to the host. A collective over the world."""
        return self._adapter.snapshot(self._plain.snapshot() if self.has_model(step, last_step, config) else None)

    def has_model(self, step: int, last_step: int, config: RunConfig) -> bool:
        """Whether engines load the plain model of `step`, or the user may be left with it."""
        keep = config.keep_models
        is_kept = bool(keep.every and step > 0 and step % keep.every == 0)
        may_be_best = keep.best is not None and config.evaluates_at(step)
        return not self.serves_adapter or step >= last_step or is_kept or may_be_best
