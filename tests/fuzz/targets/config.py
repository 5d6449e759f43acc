"""A config's TOML, and then a part for each `--set`."""

from pathlib import Path

from schemas.config.limits import check_limits
from schemas.config.loading import dump_config, parse_config
from schemas.config.run import demo_config_path
from schemas.errors import ConfigError

_EXAMPLES = Path(__file__).parents[3] / "examples"
_OVERRIDES = [b"trainer.betas=[0.9, 0.95]", b'sampling.chat_template_args={a=[1, "b", {c=0.5}]}', b"slurm.time=1:00:00"]


def seeds():
    return [[path.read_bytes(), *_OVERRIDES] for path in [demo_config_path(), *sorted(_EXAMPLES.rglob("*.toml"))]]


def check(parts, directory):
    overrides = [part.decode(errors="surrogateescape") for part in parts[1:]]
    path = directory / "config.toml"
    try:
        config = parse_config(parts[0].decode(errors="replace"), path, overrides)
        check_limits(config)
    except ConfigError:
        return False
    written = dump_config(config)
    assert dump_config(parse_config(written, path)) == written
    return True
