"""Moving aside what a run made of the steps that a rewind has superseded. No result is deleted."""

import shutil
from pathlib import Path

from bus.recording.best_model import read_best
from bus.recording.evaluations import read_summaries, write_summaries
from consumers.trainer.client.metrics_file import cut_after
from deploy.console.trained_steps import last_trained_step
from schemas.events import Evaluated, Rewound
from schemas.runtime.files import writing
from schemas.runtime.run_dir import RunDir


def move_superseded_files(run_dir: RunDir, rewound: Rewound) -> Path | None:
    """Return the folder that they went to, or None if there were none."""
    folder, step = run_dir.superseded(rewound.first_group), rewound.step
    summaries = read_summaries(run_dir)
    kept_summaries = [each for each in summaries if each.step <= step]
    directories = [*run_dir.saved_evaluations().items(), *run_dir.saved_models().items()]
    later = [path for number, path in directories if number > step]
    with writing(folder):
        run_dir.progress.unlink(missing_ok=True)  # The console and `rollbus status` would show a superseded step.
        if last_trained_step(run_dir) > step:
            shutil.copyfile(run_dir.metrics, _place_of(run_dir.metrics, run_dir, folder))
            cut_after(run_dir.metrics, step)
        if kept_summaries != summaries:
            shutil.copyfile(run_dir.evaluations, _place_of(run_dir.evaluations, run_dir, folder))
            write_summaries(run_dir, kept_summaries)
        if (best := read_best(run_dir)) and _is_superseded(best, rewound):
            model = run_dir.kept_models / run_dir.best_model.readlink()
            later += [run_dir.best_model, model, model.with_suffix(".json")]
        for path in later:
            path.rename(_place_of(path, run_dir, folder))
    return folder if folder.exists() else None


def _is_superseded(best: Evaluated, rewound: Rewound) -> bool:
    """A score that a faulty reward gave might never be beaten, so it counts no more than a superseded step's."""
    prefixes = tuple(f"eval/{name}/" for name in rewound.changed_envs)
    return best.step > rewound.step or any(metric.startswith(prefixes) for metric in best.metrics)


def _place_of(path: Path, run_dir: RunDir, folder: Path) -> Path:
    place = folder / run_dir.relative(path)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
