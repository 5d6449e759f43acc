"""The trial: a few real steps of a tiny model, through the user's engines, router, ranks and weight transfer."""

import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from consumers.engine_admin.collective import TRANSFER_DONE, TRANSFER_FAILED
from deploy.doctor.context import read_log, run_logged
from deploy.doctor.findings import Finding
from deploy.doctor.gpus import PROBE, run_probe
from deploy.doctor.nodes import Site
from deploy.doctor.trial_setup import STEPS, model_settings, trial_config, write_model_files, write_tasks
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.runtime.live import Progress, read_progress
from schemas.runtime.run_dir import RunDir


def run_trial(config: RunConfig, directory: Path, site: Site, timeout_s: float, *, on_gpu: bool) -> Finding:
    deadline = time.monotonic() + timeout_s
    model, tasks, logs = directory / "tiny-model", directory / "tasks.jsonl", directory / "logs"
    settings = model_settings(config, on_gpu=on_gpu)
    write_model_files(model, settings)
    write_tasks(tasks)
    saved = run_probe([sys.executable, "-P", PROBE, "weights", str(model)], {}, logs / "tiny-model.log", timeout_s)
    if isinstance(saved, Finding):
        return saved
    trial, run_dir = trial_config(config, model, tasks, width=settings["hidden_size"]), RunDir(directory / "trial")
    run_dir.create()
    run_dir.config.write_text(dump_config(trial))
    code = run_logged(site.train_command(run_dir.path), {}, logs / "trial.log", deadline - time.monotonic())
    if code != 0:
        return _failure(read_log(logs / "trial.log"), code, timeout_s, run_dir)
    metrics = [json.loads(line) for line in run_dir.metrics.read_text().splitlines()]
    progress = read_progress(run_dir)
    assert progress
    return judge_trial(trial, metrics, progress, read_log(run_dir.log("engine_admin")))


def _failure(lines: list[str], code: int | None, timeout_s: float, run_dir: RunDir) -> Finding:
    remedy = f"each process has a log in {run_dir.logs}"
    if code is None:
        waits = [f"; last seen: {line}" for line in lines if "waiting for" in line or line.startswith("starting ")]
        text = f"it did not finish within {timeout_s:g} s{waits[-1] if waits else ''}"
        return Finding("FAIL", text, f"raise --timeout if a log in {run_dir.logs} shows progress", lines[-30:])
    first = next((index for index, line in enumerate(lines) if line.startswith("error: ")), None)
    if first is None:
        return Finding("FAIL", f"it exited with code {code}", remedy, lines[-30:])
    # A launcher's message may go on with the end of a log, whose last error is the likeliest cause.
    text, quoted = lines[first].removeprefix("error: ").partition(" The last lines of")[0], lines[first + 1 :]
    causes = [line.strip() for line in quoted if "error:" in line.lower()]
    return Finding("FAIL", " ".join([text, *causes[-1:]]), remedy, quoted[-30:])


def transfer_problem(admin_log: Sequence[str]) -> str | None:
    """Say what kept `nccl` or `sparse_disk` from working. A run goes on without them, from the weights' directory."""
    if failed := [line for line in admin_log if TRANSFER_FAILED in line]:
        return failed[0][failed[0].index(TRANSFER_FAILED) :]
    if not any(TRANSFER_DONE in line for line in admin_log):
        return "the engines read every update from its directory, and took none by inference.weight_transfer"
    return None


def judge_trial(
    config: RunConfig, metrics: Sequence[dict[str, Any]], progress: Progress, admin_log: Sequence[str]
) -> Finding:
    """Look for the faults that a finished run survives. The trainer has held each step's KL to its limit already."""
    inference = config.inference
    if inference.weight_transfer != "filesystem" and (problem := transfer_problem(admin_log)):
        remedy = 'inference.weight_transfer = "filesystem" needs no sender; the trial\'s engine_admin.log has more'
        return Finding("FAIL", problem, remedy, list(admin_log[-15:]))
    if progress.dropped:
        reasons = ", ".join(f"{count} as {reason}" for reason, count in progress.dropped.items())
        return Finding("FAIL", f"groups were dropped: {reasons}", "`rollbus inspect` on the trial gives each reason")
    norms = [line["grad_norm"] for line in metrics]
    if not all(norm is not None and math.isfinite(norm) for norm in norms) or not any(norms[:-1]):
        remedy = "try the default trainer.attention and trainer.experts, without trainer.compile"
        return Finding("FAIL", f"the weights did not train: the gradient's norms were {norms}", remedy)
    if behind := [each.name for each in progress.engines if not (each.label or "").startswith(f"{STEPS}-")]:
        return Finding("FAIL", f"{', '.join(behind)} did not take the last weights")
    shape = f"{len(progress.engines)} x {inference.engine} and {config.trainer.ranks} x trainer"
    text = f"{len(metrics)} steps on {shape}, weights by {inference.weight_transfer}"
    text += f"; mismatch_kl at most {max(line['mismatch_kl'] for line in metrics):.1g}"
    if config.trainer.replay_routes:
        text += f"; routes replayed, {max(line['route_disagreement'] for line in metrics):.1%} of them differing"
    return Finding("ok", text)
