"""Checking a run's teacher before anything is started."""

from deploy.startup.identity import Settings, stored_settings
from deploy.startup.model_files import check_model, check_model_suits_run
from producers.vllm.arguments import users_arguments
from router.teacher_server import inspect_server
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.errors import ModelError
from schemas.model.hf_config import read_settings
from schemas.model.teacher import check_context_length, context_length, naming_teachers_keys, teacher_as_served
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

_KEY = "teacher"


def check_teacher(config: RunConfig, run_dir: RunDir, *, reaches_servers: bool) -> Settings:
    """Check that the teacher can score the student's samples, and return its part of the run's identity.

    Groups that were scored before a stop are trained after it, so a resume must keep the teacher. Unless this machine
    `reaches_servers`, `teacher.url` is left for the job to check.
    """
    if not (teacher := config.teacher):
        return {}
    if teacher.name:
        return {_KEY: f"the weights {_check_named(config)}"}
    if not reaches_servers:
        return {_KEY: stored_settings(run_dir).get(_KEY, "a server")}
    served = inspect_server(teacher, load_tokenizer(config.model).backend_tokenizer)
    check_context_length(context_length(config.model, config.inference.max_model_len), served.max_model_len)
    return {_KEY: f"the served model {served.name}"}


def _check_named(config: RunConfig) -> str:
    """Check `teacher.name`, and return the fingerprint of its weights."""
    served = teacher_as_served(config)
    with naming_teachers_keys():
        users_arguments(served.inference.vllm, "both")
        fingerprint = check_model(served.model)
        check_model_suits_run(served.model, served.inference, RunMode("serve", last_step=0))
    _check_vocabulary(config.model, served.model)
    check_context_length(served.inference.max_model_len, context_length(served.model))
    return fingerprint


def _check_vocabulary(student: ModelConfig, teacher: ModelConfig) -> None:
    """Check that each of the student's tokens has the same id in the teacher, which may have more."""
    ours, theirs = ({id_: text for text, id_ in load_tokenizer(m).get_vocab().items()} for m in (student, teacher))
    problem = f"teacher.name: {teacher.name} has another vocabulary than {student.name}"
    if different := [id_ for id_, text in ours.items() if theirs.get(id_) != text]:
        first = min(different)
        found = repr(theirs[first]) if first in theirs else "missing"
        raise ModelError(
            f"{problem}: token {first} is {found} in the teacher and {ours[first]!r} in the student, and "
            f"{len(different)} tokens differ in all. Distillation compares the two models token by token"
        )
    our_rows, their_rows = (read_settings(model.directory).get("vocab_size") for model in (student, teacher))
    if our_rows and their_rows and their_rows < min(our_rows, max(ours) + 1):
        raise ModelError(f"{problem}: it scores {their_rows} tokens, and the student has {max(ours) + 1}")
