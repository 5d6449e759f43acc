"""Checksums of the user's code that a config names, with which a resume notices that a reward or a loss was edited."""

import ast
import importlib.util
import sysconfig
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from schemas.config.run import RunConfig
from schemas.events import RunConfigured
from schemas.runtime.imports import files_that_run, imported_names
from schemas.runtime.name_clashes import OWN_PACKAGES


def code_checksums(config: RunConfig) -> dict[str, str]:
    """By config key. Each covers a module and the user's modules that it imports, but no paths, comments or layout."""
    named = {
        "trainer.loss.type": config.trainer.loss.type,
        "trainer.loop": config.trainer.loop or "",
        "packer.advantage": config.packer.advantage,
        "sampling.reply_format": config.sampling.reply_format,
    }
    for name, env in config.env.items():
        named |= {f"env.{name}.type": env.type, f"env.{name}.reward": env.reward}
    sources = {key: name.rpartition(":")[0] for key, name in named.items()}
    for name, env in config.env.items():
        if env.type == "verifiers" and env.name:
            sources[f"env.{name}.name"] = env.name if env.name.endswith(".py") else env.name.replace("-", "_")
    files = {key: _files_of(source) for key, source in sources.items() if source}
    return {key: _checksum(found) for key, found in files.items() if found}


def earlier_checksums(config: RunConfig, recorded: RunConfigured | None) -> dict[str, str]:
    """The checksums of an earlier `config`. If none were recorded, those of its files as they are now.

    Those cannot show an edit, but they tell `old/reward.py` from another `new/reward.py`.
    """
    return recorded.code if recorded and recorded.code else code_checksums(config)


def _files_of(source: str) -> set[Path]:
    """The file of a script or a module, and those beside it that it imports. Empty if there is no such file."""
    if source.endswith(".py"):
        return _with_imports({Path(source)}, Path(source).parent, None) if Path(source).is_file() else set()
    package = source.partition(".")[0]
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not (places := list(spec.submodule_search_locations or filter(None, [spec.origin]))):
        return set()
    directory = Path(places[0]).parent
    # An installed package's neighbours are all the other libraries.
    is_installed = directory.name == Path(sysconfig.get_path("purelib")).name
    return _with_imports(set(files_that_run(directory, source)), directory, package if is_installed else None)


def _with_imports(files: set[Path], directory: Path, only_package: str | None) -> set[Path]:
    unread, seen = list(files), set(files)
    while unread:
        for name in imported_names(unread.pop(), directory):
            package = name.partition(".")[0]
            if package not in (*OWN_PACKAGES, "rollbus") and only_package in (None, package):
                new = set(files_that_run(directory, name)) - seen
                unread += new
                seen |= new
    return seen


def _checksum(files: set[Path]) -> str:
    return xxh3_64_hexdigest(b"\0".join(sorted(map(_normal_form, files))))


def _normal_form(file: Path) -> bytes:
    content = file.read_bytes()
    try:
        return ast.unparse(ast.parse(content)).encode(errors="backslashreplace")
    except (SyntaxError, ValueError):  # A module that is imported only later may be broken, and the run never notice.
        return content
