"""A package that the config needs and that is missing is refused, with its remedy, before anything starts."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from deploy.cli.main import main
from deploy.startup.packages import INSTALL_GPU_SET, EnginePythonError, missing_packages
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.errors import EXIT_REFUSED
from schemas.runtime.entrypoint import reporting_errors
from schemas.runtime.mode import RunMode
from tests.deploy.launching import EXAMPLES

TRAIN = RunMode("train", 1)
DISAGGREGATED = EXAMPLES / "slurm" / "disaggregated.toml"
SINGLE_NODE = EXAMPLES / "slurm" / "single_node.toml"
DEEP_EP = "inference.vllm.decode.args.all2all-backend=deepep_low_latency"


@pytest.fixture
def python(tmp_path):
    """The interpreter of a real environment of its own, which has only an empty `vllm`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    install(tmp_path / "venv" / "bin" / "python", "vllm")
    return tmp_path / "venv" / "bin" / "python"


def install(python, module):
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (packages / f"{module}.py").write_text("raise SystemExit('looking for a package must not import it')")


def missing(python, *overrides, config=DISAGGREGATED, mode=TRAIN):
    settings = load_config(config, [f"inference.vllm.python={python}", *overrides])
    return [package.name for package in missing_packages(settings, mode)]


def invoke(tmp_path, command, python, *overrides, flags=()):
    settings = [f"--set={each}" for each in (f"inference.vllm.python={python}", *overrides)]
    return CliRunner().invoke(main, [command, str(DISAGGREGATED), "--out", str(tmp_path / "run"), *flags, *settings])


def test_packages_are_looked_for_in_the_engines_own_environment(python):
    assert missing(python, config=EXAMPLES / "slurm" / "multi_node.toml") == []
    assert missing(python, DEEP_EP) == ["NIXL", "DeepEP"]

    install(python, "nixl")
    assert missing(python, DEEP_EP) == ["DeepEP"]

    install(python, "deep_ep")
    assert missing(python, DEEP_EP) == []


def test_a_roles_variables_count_for_that_role_alone(python, tmp_path):
    (tmp_path / "nixl.py").touch()

    assert missing(python, f"inference.vllm.env.PYTHONPATH={tmp_path}") == []
    assert missing(python, f"inference.vllm.decode.env.PYTHONPATH={tmp_path}") == ["NIXL"]


def test_another_connector_is_needed_in_the_place_of_nixl(python):
    assert missing(python, "inference.vllm.args.kv_transfer_config.kv_connector=MooncakeConnector") == ["Mooncake"]


def test_a_directory_of_the_name_is_no_package(python, tmp_path, monkeypatch):
    (tmp_path / "nixl").mkdir()
    monkeypatch.chdir(tmp_path)

    assert missing(python) == ["NIXL"]


def test_a_teachers_engine_needs_its_packages_under_the_teachers_keys(python):
    next(python.parents[1].glob("lib/*/site-packages/vllm.py")).unlink()
    teacher = ["teacher.name=some/model", "teacher.engine=vllm", f"teacher.vllm.python={python}"]

    (found,) = missing_packages(load_config(demo_config_path(), teacher), TRAIN)

    assert str(found).startswith(f'teacher.engine = "vllm" needs vLLM, which is not installed for {python}')
    assert "teacher.vllm.python" in found.remedy


def test_only_the_parts_that_a_run_has_need_packages(python, tmp_path, monkeypatch):
    flash = "trainer.attention=flash_attention_3"
    assert missing(python, flash, mode=RunMode("serve", 0)) == ["NIXL"]
    assert missing(python, flash, mode=RunMode("replay", 1)) == ["flash-attn-3"]

    (tmp_path / "flash_attn_3-3.0.dist-info").mkdir()
    (tmp_path / "flash_attn_3-3.0.dist-info" / "METADATA").write_text("Name: flash_attn_3\nVersion: 3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert missing(python, flash, mode=RunMode("replay", 1)) == []


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "there is no program"), ("echo 'no such image' >&2; exit 1", "no such image")]
)
def test_an_interpreter_that_does_not_run_is_named(tmp_path, script, cause):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)

    with pytest.raises(EnginePythonError, match=f"inference.vllm.python: .*{cause}"):
        missing(tmp_path / "python")


def test_a_wrapper_may_print_lines_of_its_own(python, tmp_path):
    (tmp_path / "wrapper").write_text(f'#!/bin/sh\necho "== nixl =="\n{python} "$@"\necho bye\n')
    (tmp_path / "wrapper").chmod(0o755)

    assert missing(tmp_path / "wrapper") == ["NIXL"]


def test_a_launch_is_refused_with_the_remedy(tmp_path):
    result = CliRunner().invoke(main, ["demo", f"--out={tmp_path}/run", "--set=trainer.attention=flash_attention_3"])

    assert result.exit_code != 0
    assert 'trainer.attention = "flash_attention_3" needs flash-attn-3' in result.output
    assert not (tmp_path / "run").exists()


def test_submit_refuses_before_it_downloads_or_writes(python, tmp_path, monkeypatch):
    monkeypatch.setattr("deploy.slurm.submit.queued_job", lambda path: None)
    monkeypatch.setattr("deploy.slurm.submit.with_snapshots", None)

    result = invoke(tmp_path, "submit", python, DEEP_EP)

    assert isinstance(result.exception, SystemExit), result.exception
    assert f"needs NIXL, which is not installed for {python}: run `pip install nixl`" in result.output
    assert "needs DeepEP" in result.output
    assert not (tmp_path / "run" / "job.sbatch").exists()


@pytest.mark.parametrize(("suffix", "warning"), [("", "needs NIXL"), ("-on-compute-nodes", "there is no program")])
def test_a_dry_run_only_warns(python, tmp_path, suffix, warning):
    result = invoke(tmp_path, "submit", f"{python}{suffix}", flags=["--dry-run"])

    assert result.exit_code == 0, result.output
    assert any(line.startswith("warning: ") and warning in line for line in result.output.splitlines())


def test_submit_only_warns_if_the_jobs_setup_may_bring_the_package(python, tmp_path, monkeypatch):
    monkeypatch.setattr("deploy.slurm.submit.slurm", lambda *_: "7")
    monkeypatch.setattr("deploy.slurm.submit.queued_job", lambda path: None)
    monkeypatch.setattr("deploy.slurm.submit.with_snapshots", lambda config, *_: config)
    monkeypatch.setattr("deploy.slurm.submit.check_contents", lambda *_, **__: None)

    result = invoke(tmp_path, "submit", python, 'slurm.setup=["module load nixl"]')

    assert result.exit_code == 0, result.output
    assert "warning: " + 'inference.deployment.type = "disaggregated" needs NIXL' in result.output


def test_sending_weights_needs_a_recent_vllm(python):
    def lacked(version, transfer, mode=TRAIN):
        (next(python.parents[1].glob("lib/*/site-packages")) / "_version.py").write_text(f"__version__ = {version!r}")
        return missing(python, f"inference.weight_transfer={transfer}", config=SINGLE_NODE, mode=mode)

    assert lacked("0.32.0", "nccl") == lacked("0.32.0", "sparse_disk") == ["vLLM 0.35"]
    assert lacked("0.32.0", "filesystem") == lacked("0.32.0", "nccl", RunMode("serve", 0)) == []
    assert lacked("0.35.1", "nccl") == lacked("0.1.dev1+g1a2b3c", "nccl") == []


@pytest.mark.parametrize("in_task_group", [False, True])
def test_a_service_that_misses_a_module_later_exits_so_that_it_is_not_restarted(capsys, in_task_group):
    error = ModuleNotFoundError("No module named 'sympy'")

    with pytest.raises(SystemExit) as ending, reporting_errors():
        raise ExceptionGroup("tasks", [error]) if in_task_group else error

    assert ending.value.code == EXIT_REFUSED
    assert f"error: No module named 'sympy'. Install it for {sys.executable}\n" in capsys.readouterr().err


def test_an_engine_finds_the_programs_of_its_environment_after_the_users_own(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\necho "$PATH"\n')
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "config.json").write_text("{}")
    settings = [f"model.name={tmp_path}", "inference.engine=vllm", f"inference.vllm.python={tmp_path}/python"]
    command = [sys.executable, "-m", "producers.vllm", f"--out={tmp_path}/run", *(f"--set={each}" for each in settings)]

    done = subprocess.run([*command, "--set=inference.vllm.env.PATH=/bin"], capture_output=True, text=True)

    assert done.stdout == f"/bin:{tmp_path}\n", done.stderr


def test_the_remedy_is_the_documented_command():
    assert INSTALL_GPU_SET in (EXAMPLES.parent / "docs" / "installing.md").read_text()
    assert INSTALL_GPU_SET in (EXAMPLES.parent / "README.md").read_text()
