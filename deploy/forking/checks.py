"""What a fork changes, and whether the parent's weights allow it."""

from collections.abc import Iterator
from dataclasses import dataclass

from bus.recording.config_history import ConfigHistory
from deploy.console.status import read_status
from deploy.forking.cut import Cut
from deploy.forking.lineage import identity_holder
from deploy.forking.settings import ForkSettings, all_differences
from deploy.startup.changes import Change, find_changes
from deploy.startup.differences import find_differences
from deploy.startup.identity import Identity, read_identity, trained_shape
from schemas.config.loading import dump_config, load_config
from schemas.config.run import RunConfig
from schemas.errors import ConfigError
from schemas.runtime.run_dir import RunDir


@dataclass(frozen=True)
class ForkChanges:
    lines: list[str]
    """For the user, and for the fork's lineage."""
    restarted: set[str]
    """The environments with other tasks, which begin their order anew."""
    changed_envs: set[str]
    """Those, and the environments whose rewards may differ."""


def check_settings(cut: Cut, settings: ForkSettings) -> None:
    """Raise `ConfigError` for a setting with which the fork could not go on from the parent's weights."""
    before, config = settings.before, settings.config
    if config.max_steps < cut.step:
        raise ConfigError(f"max_steps = {config.max_steps} is before step {cut.step}, where the fork begins")
    _check_engines(cut.parent.run_dir, config)
    if config.model.random_init:
        _check_seed(cut, config)
    if not cut.step:
        return
    was, now = (trained_shape(each.trainer.lora, each.trainer.train_only) for each in (before, config))
    if key := next((key for key in was if was[key] != now.get(key)), None):
        raise ConfigError(
            f"a fork cannot change {key} from {was[key]} to {now.get(key)}, since the checkpoint holds the tensors "
            "that the parent trained. Fork at step 0, or start a new run with published weights as its model.name"
        )
    if before.with_routes != config.with_routes:
        raise ConfigError(
            "a fork cannot change inference.return_routed_experts, since all rollouts of a recording have routes or "
            "none has. trainer.replay_routes = false trains without them"
        )


def find_fork_changes(cut: Cut, settings: ForkSettings, identity: Identity, code: dict[str, str]) -> ForkChanges:
    """Compare the fork with its parent at the cut. Raises `ConfigError` if it has another model."""
    stored = read_identity(identity_holder(cut.parent.run_dir, cut.settings_step))
    changes = find_changes(stored, identity) if stored.settings else []
    if model := next((change for change in changes if change.key == "model.name"), None):
        raise ConfigError(f"a fork goes on with its parent's model, and cannot have another {model}")
    before, config = settings.before, settings.config
    differences = find_differences(before, config, settings.code_before, code)
    of_tasks = [change for change in changes if change.key.startswith(("env.", "eval.")) and change.was and change.now]
    restarted = {name for change in of_tasks if (name := _env_of(change)) and _changes_the_order(change)}
    listed = [
        *all_differences(before, config),
        *(each for each in differences if each.in_code),
        *(_described(change) for change in of_tasks if not change.key.endswith(".holdout")),
    ]
    changed_envs = {each.env for each in differences} | {_env_of(change) for change in of_tasks}
    return ForkChanges(list(map(str, listed)), restarted, {name for name in changed_envs if name})


def fork_warnings(cut: Cut, settings: ForkSettings, changes: ForkChanges) -> Iterator[str]:
    parent, before, config = cut.parent.run_dir, settings.before, settings.config
    if not identity_holder(parent, cut.settings_step).identity.exists():
        yield f"{parent.identity} is missing, so the model and the tasks are taken to be the parent's"
    for name, env in config.env.items():
        was = before.env.get(name)
        is_redrawn = config.seed != before.seed or name in changes.restarted
        if cut.step and was and env.holdout and is_redrawn:
            yield (
                f"env.{name}.holdout is drawn again from the seed and the tasks, so the fork may evaluate on tasks "
                "that the parent trained on; an [eval.env] section keeps its tasks"
            )
    if f'"{parent.path}/' in dump_config(config):
        yield f"the fork's config names a file in {parent.path}, which it will miss if that directory is deleted"


def _check_seed(cut: Cut, config: RunConfig) -> None:
    """The seed draws the first weights of a model that has none stored, and no checkpoint holds those."""
    configs = ConfigHistory(cut.parent)
    first_seed, trainer = configs.load(configs.recorded(1)).seed, config.trainer
    needs = {
        "a fork at step 0 begins with them": not cut.step,
        "they stay frozen under trainer.lora and trainer.train_only": trainer.lora or trainer.train_only,
        "they are the reference of trainer.loss": trainer.loss.needs_reference,
    }
    if config.seed != first_seed and (need := next((need for need, applies in needs.items() if applies), None)):
        raise ConfigError(
            f"the fork needs seed = {first_seed}: {config.model.name} draws its first weights from the seed, and {need}"
        )


def _check_engines(parent: RunDir, config: RunConfig) -> None:
    ours, theirs = config.inference.external, load_config(parent.config).inference.external
    if not (ours and theirs):
        return
    shared = {*ours.engines, *ours.prefill_engines} & {*theirs.engines, *theirs.prefill_engines}
    if shared and read_status(parent).running:
        raise ConfigError(
            f"the parent is running on {min(shared)}, and the fork would load its own weights there; stop the parent, "
            "or set inference.external to other engines"
        )


def _described(change: Change) -> str:
    is_summary = change.key == f"env.{_env_of(change)}"
    return f"{change.key}: other tasks train" if is_summary else str(change)


def _env_of(change: Change) -> str | None:
    section, name, *_ = change.key.split(".")
    return name if section == "env" else None


def _changes_the_order(change: Change) -> bool:
    """Whether other tasks train now. Mended answers and fields leave each task in its place."""
    return not change.key.endswith((".answers", ".fields"))
