"""Fuzz rollbus's parsers with atheris: `python -m tests.fuzz [TARGET]...`.

Each module of `tests/fuzz/targets` has `seeds()`, which returns valid inputs as lists of parts, and
`check(parts, directory)`, which raises on a fault and returns whether the input was accepted.
"""

import importlib
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.fuzz import mutation
from tests.fuzz.targets import TARGETS

_PACKAGES = ["schemas", "bus", "producers", "consumers"]
_LIMITS = ["-timeout=20", "-rss_limit_mb=2048", "-max_len=32768"]
"""An input is a fault if it takes more seconds, or brings the process to more memory, than this."""


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=click.Choice(TARGETS))
@click.option("--seconds", default=60, show_default=True, help="Of CPU time, for each target.")
@click.option("--out", default="runs/fuzz", show_default=True, type=Path, help="For corpora, logs and failing inputs.")
@click.option("--replay", type=click.Path(exists=True, path_type=Path), help="Run this one input of a TARGET.")
@click.option("--scratch", hidden=True, type=Path, help="Fuzz in this process, with files in this directory.")
def main(targets, seconds, out, replay, scratch):
    if (replay or scratch) and len(targets) != 1:
        raise click.UsageError("name one target")
    if scratch:
        fuzz(targets[0], seconds, out / targets[0], scratch)
    with tempfile.TemporaryDirectory() as directory:
        if replay:
            accepted = _load(targets[0]).check(mutation.split(replay.read_bytes()), Path(directory))
            click.echo(f"no fault; the input was {'accepted' if accepted else 'refused'}")
        elif not all([_fuzz_in_a_child(name, seconds, out, directory) for name in targets or TARGETS]):  # noqa: C419
            sys.exit(1)


def _load(name):
    return importlib.import_module(f"tests.fuzz.targets.{name}")


def _fuzz_in_a_child(name, seconds, out, scratch):
    """Return whether no fault was found. libFuzzer ends its process, so each target needs its own."""
    (out / name / "corpus").mkdir(parents=True, exist_ok=True)
    log = out / name / "log"
    command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={seconds}", f"--out={out}", f"--scratch={scratch}"]
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file).returncode
    text = log.read_text(errors="replace")
    if status == 0:
        click.echo(f"{name}: {text.splitlines()[-1]}")
        return True
    found = re.search(r"Test unit written to (.+)", text)
    click.echo(f"{name}: FAILED; see {log}" + (f", and run with `{name} --replay {found[1]}`" if found else ""))
    return False


def fuzz(name, seconds, out, scratch):
    import atheris

    with atheris.instrument_imports(include=_PACKAGES):
        target = _load(name)
    seeds = [mutation.join(parts) for parts in target.seeds()]
    for number, data in enumerate(seeds):
        (out / "corpus" / f"seed-{number}").write_bytes(data)

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.3:  # The corpus fills with refused inputs, which one change seldom makes valid again.
            data = rng.choice(seeds)
        return mutation.mutate(data, rng, lambda part: atheris.Mutate(part, len(part) + 64))[:max_size]

    outcomes, deadline = Counter(), time.process_time() + seconds

    def check(data):
        outcomes[target.check(mutation.split(data), scratch)] += 1
        if time.process_time() > deadline:  # libFuzzer's own limit is in wall time, which a busy machine would use up.
            print(f"no fault in {outcomes.total():,} executions; {outcomes[True]:,} inputs were accepted", flush=True)
            os._exit(0)

    atheris.Setup([name, f"-artifact_prefix={out}/", *_LIMITS, str(out / "corpus")], check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
