"""The run directory: where everything that outlives a process is kept."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from schemas.errors import RunError
from schemas.runtime.files import writing
from schemas.runtime.lock_holder import LockHolder


class RunDir:
    """Every path of a run's directory. Only `create`, `create_id` and `exclusive` write anything."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).resolve()
        self.id_file = self.path / "run_id"
        self.credential_file = self.path / "credential"
        self.config = self.path / "config.toml"
        self.identity = self.path / "identity.json"
        self.task_digests = self.path / "task_digests.msgpack"
        """A checksum of each task, with which a refused resume names the tasks that have changed."""
        self.replay_plan = self.path / "replay.json"
        """In a replay: the steps to train again, and what they gave the first time."""
        self.catch_up = self.path / "catch-up"
        """In a fork that has no checkpoint of its first step yet: the replays that train up to it."""
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "eval.jsonl"
        self.evaluation_details = self.path / "evaluations"
        """Holds a directory for each evaluation, with its tasks' results and their rollouts."""
        self.task_rewards = self.path / "task_rewards.msgpack"
        self.bad_tasks = self.path / "bad_tasks"
        """Holds a file for each task that is dropped because it blocks or kills its worker."""
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.recording = self.path / "recording"
        self.recording_index = self.recording / "index"
        self.payloads = self.path / "payloads"
        self.weights = self.path / "weights"
        self.frozen_weights = self.weights / ".frozen"
        """While the trainer runs: the files of the tensors that never change, to which published weights link."""
        self.kept_models = self.path / "kept_models"
        self.best_model = self.kept_models / "best"
        """A link to the directory of the best model so far."""
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.processes = self.path / "processes.json"
        self.llmd_files = self.path / "llm-d"
        self.job_script = self.path / "job.sbatch"
        self.job_log = self.logs / "slurm.log"

        self.live = self.path / "live"
        """Locks, heartbeats and addresses. Nothing in it matters once the run's processes have gone."""
        self.addresses = self.live / "addresses.json"
        self.launched_config = self.live / "config.toml"
        """The config as the launcher adopted it, which no edit of `config.toml` reaches."""
        self.launched_code = self.live / "code.json"
        """The checksums of the user's code when the launcher started, for the recorder to put on the log."""
        self.joined = self.path / "joined"
        """Holds a directory for each inference job that has joined the run, with its logs."""
        self.before_submit = self.live / "before-submit.msgpack"
        """The settings that `submit` replaced, which its job puts back if it refuses the new ones."""
        self.progress = self.live / "progress.json"
        self.trainer_claim = self.live / "trainer.claim"
        """Names the newest trainer, so that an older one stops also where locks do not cross hosts."""
        self.heartbeats = self.live / "heartbeats"
        self.restart_groups = self.live / "teams"
        self.rendezvous = self.live / "job"
        """Holds a directory for each attempt of a job, through which its nodes agree on their ports."""
        self.weight_patches = self.live / "patches"
        self.sender_packages = self.live / "sender-path"
        """Links to the packages that the weight sender imports in vLLM's environment."""
        self.random_model = self.live / "vllm-model"
        """Random weights for vLLM to start from, when the model has none."""

    def log(self, process: str) -> Path:
        return self.logs / f"{process}.log"

    def heartbeat(self, process: str) -> Path:
        return self.heartbeats / f"{process}.json"

    def lock(self, name: str) -> Path:
        return self.live / f"{name}.lock"

    def job_attempt(self, attempt: str) -> Path:
        """The rendezvous directory of one attempt of a job."""
        return self.rendezvous / attempt

    def restart_group(self, name: str) -> Path:
        return self.restart_groups / name

    def llmd_file(self, name: str) -> Path:
        return self.llmd_files / f"{name}.json"

    def vllm_scratch(self, rank: int, *, teacher: bool = False) -> Path:
        return self.live / (f"vllm-teacher-{rank}" if teacher else f"vllm-{rank}")

    def sink_cursor(self, sink: str) -> Path:
        """Where the monitor notes which steps it has sent to `sink`."""
        return self.path / f".{sink}-sent.json"

    def config_until(self, step: int) -> Path:
        """The config of the steps through `step`, for a recording of format 1, which has no config among its events."""
        return self.path / f"config-until-step-{step}.toml"

    def steps_with_kept_configs(self) -> list[int]:
        """The steps for which `config_until` exists."""
        return [int(path.stem.rpartition("-")[2]) for path in self.path.glob("config-until-step-[0-9]*.toml")]

    def published_weights(self, label: str) -> Path:
        return self.weights / label

    def kept_model(self, step: int) -> Path:
        return self.kept_models / f"step_{step:06}"

    def saved_models(self) -> dict[int, Path]:
        """The models that `keep_models.every` has kept, by step."""
        return _by_step(self.kept_models)

    def superseded(self, first_group: int) -> Path:
        """Where the rewind that went on with `first_group` has put the results of the steps that it superseded."""
        return self.path / "superseded" / f"before_group_{first_group:09}"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06}"

    def saved_checkpoints(self) -> dict[int, Path]:
        """The checkpoints on disk, by step, oldest first."""
        return _by_step(self.checkpoints)

    def evaluation(self, step: int) -> Path:
        return self.evaluation_details / f"step_{step:06}"

    def saved_evaluations(self) -> dict[int, Path]:
        return _by_step(self.evaluation_details)

    def draft_of(self, final: Path, step: int) -> Path:
        """Where the ranks write the weights or the checkpoint of `step`, before that is moved to `final`."""
        return final.with_name(f".draft-{step}")

    def drafts(self) -> list[Path]:
        return [*self.weights.glob(".draft-*"), *self.checkpoints.glob(".draft-*")]

    def relative(self, path: Path) -> str:
        """How an event names `path`."""
        return str(path.relative_to(self.path))

    def create(self) -> None:
        """Make the directory, the run's id and its credential, keeping any that exist."""
        self.create_id()
        _write_secret(self.credential_file, 0o600)

    def create_id(self) -> None:
        """Make the directory and the run's id but no credential, for a directory that may go to somebody else."""
        _write_secret(self.id_file, 0o644)

    @property
    def holds_a_run(self) -> bool:
        return self.id_file.exists()

    def refuse_if_foreign(self, *also: Path) -> None:
        """Raise `RunError` if the directory holds no run but has files that a run would overwrite, or any of `also`."""
        if self.holds_a_run:
            return  # Without looking further, because NFS would remember that `weights` and `payloads` were missing.
        ours = [
            *also,
            self.metrics,
            self.evaluations,
            self.evaluation_details,
            self.recording,
            self.payloads,
            self.weights,
            self.kept_models,
            self.checkpoints,
            self.processes,
        ]
        found = [path.name for path in ours if path.exists()]
        if found and not self.holds_a_run:  # Another service may have begun the run just now.
            raise RunError(
                f"{self.path} is not a run directory, and a run would overwrite its {found[0]}; choose another --out"
            )

    @cached_property
    def run_id(self) -> str:
        """A random name, which stays with the directory when that moves."""
        return _read_secret(self.id_file)

    @cached_property
    def namespace(self) -> str:
        """This run's name on a NATS server. A copy of the directory has another, so the two never meet."""
        return hashlib.sha256(self.run_id.encode() + bytes(self.path)).hexdigest()[:16]

    @cached_property
    def credential(self) -> str:
        """The secret that the engines' admin routes require, as does a broker that rollbus started."""
        return _read_secret(self.credential_file)

    def inside(self, relative: str) -> Path:
        """Resolve a path that an event names. Raises `RunError` if it leads outside the directory."""
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise RunError(f"{relative!r} is outside the run directory")
        return self.path / relative

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """Hold the run's lock `name`, or raise `AlreadyRunning`. The lock is released however the process ends."""
        _make_directory(self.live)
        with self.lock(name).open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                note = lock.read()
                message = f"another {name} is running in {self.path} ({note})"
                if (holder := LockHolder.parse(note)) and not holder.is_on_this_host:
                    message += f"; if {holder.host} has crashed, its lock may be left over: delete {self.lock(name)}"
                raise AlreadyRunning(message) from None
            except OSError as error:
                raise RunError(
                    f"cannot lock {self.lock(name)}: {error.strerror}. The run directory needs a file system with "
                    "working `flock`, such as Lustre mounted with that option, or NFS with its lock service"
                ) from None
            lock.truncate(0)
            lock.write(str(LockHolder.this_process()))
            lock.flush()
            yield


class AlreadyRunning(RunError):
    """Another process holds the lock."""

    retryable = True


def _by_step(directory: Path) -> dict[int, Path]:
    numbered = ((path.name.removeprefix("step_"), path) for path in directory.glob("step_*"))
    return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))


def _write_secret(path: Path, mode: int) -> None:
    """Write random text to `path` unless it exists. Of several processes that find it missing, one writes it for all."""
    if path.exists():
        return
    _make_directory(path.parent)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with writing(path):
        with open(draft, "w", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(secrets.token_hex(24))
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()


def _read_secret(path: Path) -> str:
    try:
        return path.read_text()
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None


def _make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"cannot create {directory}: {error.strerror}") from None
