"""Checkpoints, in `torch.distributed.checkpoint`'s format.

Every entry is a tensor under a name that does not depend on how the model is spread over ranks:
`model.NAME`, `optimizer.NAME.{step,exp_avg,exp_avg_sq}`, `random.RANK.DEVICE` and `step`, which also places the schedule.
Frozen parameters are left out, since the run's model has them.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.parallel import ParallelDims, local_shard
from consumers.trainer.state.optimizer import Optimizer
from schemas.errors import DamageError, RunError
from schemas.runtime.checksums import Checksums, FileState, hash_files


def save_checkpoint(optimizer: Optimizer, dims: ParallelDims, step: int, directory: Path) -> None:
    """Write the weights, the optimiser and the random generators as they are after `step`. A collective."""
    _write(_whole_state(optimizer, dims, step), step, None, directory)


class CheckpointSnapshots:
    """Takes checkpoints that another thread writes, one at a time. Making one is a collective."""

    def __init__(self, optimizer: Optimizer, dims: ParallelDims, timeout: timedelta | None = None) -> None:
        self._optimizer = optimizer
        self._dims = dims
        self._group = dist.new_group(backend="gloo", timeout=timeout) if dims.world.size > 1 else None
        """For the ranks to plan their files. The writing thread must not share a group with the training thread."""

    def take(self, step: int) -> Snapshot:
        """Copy this rank's shards of what `save_checkpoint` would write to the host. No rank waits for another."""
        state = _whole_state(self._optimizer, self._dims, step)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        return Snapshot(partial(_write, copies, step, self._group), checksums=self._own_checksums)

    def _own_checksums(self, directory: Path) -> Checksums:
        return hash_files(directory, [path.name for path in directory.glob(f"__{self._dims.world.index}_*.distcp")])


def load_checkpoint(optimizer: Optimizer, dims: ParallelDims, step: int, directory: Path) -> None:
    """Put the model, the optimiser and the random generators back as they were after `step`.

    Raises `DamageError` for a file that is missing or cut, which is all that shows in a checkpoint without checksums.
    """
    with _as_run_error(f"cannot resume from {directory}"):
        metadata = _read_metadata(directory)
        if dims.world.index == 0:
            _require_whole_files(directory, metadata)
        saved = metadata.state_dict_metadata
        training = _training_state(optimizer)
        if differing := training.keys() ^ {key for key in saved if key.startswith(("model.", "optimizer."))}:
            raise RunError(
                f"{directory} was written with another model or another trainer.train_only or trainer.lora: they differ in {min(differing)}"
            )
        # A rank or a device that the checkpoint never had keeps its freshly seeded generator.
        random = {key: state for key, state in _random_state(dims).items() if key in saved}
        saved_step = torch.tensor(0)
        load({**training, **random, "step": saved_step}, checkpoint_id=directory)
    if saved_step != step:
        raise RunError(f"{directory} holds step {int(saved_step)}, not step {step}")
    optimizer.refresh_model()
    for key, state in random.items():
        if key.endswith(".cuda"):
            torch.cuda.set_rng_state(state)
        else:
            torch.set_rng_state(state)


def _read_metadata(directory: Path) -> Metadata:
    try:
        return FileSystemReader(directory).read_metadata()
    except FileNotFoundError:
        raise DamageError(f"{directory / '.metadata'} is missing") from None
    except (EOFError, pickle.UnpicklingError) as error:
        raise DamageError(f"{directory / '.metadata'} is cut short or damaged: {_reason(error)}") from None


def _require_whole_files(directory: Path, metadata: Metadata) -> None:
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    for name, end in ends.items():
        if (size := FileState.of(directory / name).size) < end:
            raise DamageError(f"{directory / name} has {size} bytes, and {end} were written")


def _reason(error: BaseException) -> str:
    return str(error) or type(error).__name__


class _Writer(FileSystemWriter):
    """`torch.save` hides a failed write behind a failed assertion. The cause must be found before the ranks exchange errors."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _write(state: dict[str, Tensor], step: int, group: dist.ProcessGroup | None, directory: Path) -> None:
    with _as_run_error(f"cannot write the checkpoint of step {step}"):
        # Copying ahead takes a CUDA stream even for tensors on the host. On a new thread that would be GPU 0's.
        on_host = all(local_shard(tensor).is_cpu for tensor in state.values())
        writer = _Writer(directory, per_thread_copy_ahead=0) if on_host else _Writer(directory)
        save(state, storage_writer=writer, process_group=group)


def _whole_state(optimizer: Optimizer, dims: ParallelDims, step: int) -> dict[str, Tensor]:
    return {**_training_state(optimizer), **_random_state(dims), "step": torch.tensor(step)}


def _training_state(optimizer: Optimizer) -> dict[str, Tensor]:
    state = {f"model.{name}": tensor for name, tensor in optimizer.weights().items()}
    for name, moments in optimizer.moments().items():
        state |= {f"optimizer.{name}.{key}": tensor for key, tensor in moments.items()}
    return state


def _random_state(dims: ParallelDims) -> dict[str, Tensor]:
    rank = dims.world.index
    state = {f"random.{rank}.cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        state[f"random.{rank}.cuda"] = torch.cuda.get_rng_state()
    return state


@contextmanager
def _as_run_error(failure: str) -> Iterator[None]:
    # Not within `catch_warnings`, which is unsafe while another thread runs.
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    try:
        yield
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise RunError(f"{failure}: {_reason(error)}") from None
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise RunError(f"{failure}: {_reason(cause)}") from None
