"""`rollbus`, with `held_trainer.py` as its trainer. The config stays as it is, unlike with a `trainer.loop`."""

from dataclasses import replace
from pathlib import Path

from deploy.cli.main import main
from deploy.planning import processes
from deploy.supervision import node


def held(spec):
    if spec.role != "trainer":
        return spec
    index, script = spec.command.index("consumers.trainer"), str(Path(__file__).with_name("held_trainer.py"))
    return replace(spec, command=[*spec.command[: index - 1], script, *spec.command[index + 1 :]])


node.plan = lambda *args, **options: [held(spec) for spec in processes.plan(*args, **options)]
main()
