"""Config of the Hugging Face models that a run keeps."""

from pydantic import PositiveInt

from schemas.config.section import Section


class KeepModelsConfig(Section):
    every: PositiveInt | None = None
    """Keep the model of every step that is a multiple of this, as `kept_models/step_N`."""
    best: str | None = None
    """A metric of `eval.jsonl`, such as `eval/math/pass@1`. The evaluated model with the highest value is kept as `kept_models/best`."""
    lower_is_better: bool = False
    """Keep the model with the lowest value of `best` instead."""


def check_best_metric(metric: str, environments: list[str], pass_sizes: list[int]) -> None:
    """Raise `ValueError` if no evaluation can have `metric`. The parts of a reward are known only once it has run."""
    setting = f"keep_models.best = {metric!r}"
    if not environments:
        raise ValueError(f"{setting} needs evaluations; add an [eval.env.NAME] section, or set env.NAME.holdout")
    prefix, _, rest = metric.partition("/")
    tasks, _, name = rest.partition("/")
    if prefix != "eval" or not name:
        raise ValueError(f"{setting} is not a metric of an evaluation, such as eval/{environments[0]}/reward_mean")
    if (env := tasks.partition(".")[0]) not in environments:
        raise ValueError(f"{setting}, but {env} is not evaluated; these are: {', '.join(environments)}")
    passes = [f"pass@{k}" for k in pass_sizes]
    if name.startswith("pass@") and name not in passes:
        raise ValueError(f"{setting}, but eval.rollouts = {pass_sizes[-1]} gives only {', '.join(passes)}")
