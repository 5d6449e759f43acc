"""Finding a user's file that rollbus's own packages would hide.

Their names are common ones, and they are imported before any user's code. So `import schemas` in a reward would give
rollbus's package, and not the `schemas.py` beside that reward.
"""

from pathlib import Path

from schemas.runtime.imports import files_that_run, imported_names

OWN_PACKAGES = ("schemas", "bus", "router", "producers", "consumers", "deploy")
_ROOT = Path(__file__).resolve().parents[2]


def find_name_clash(script: Path, directory: Path) -> str | None:
    """Describe an import, by `script` or by a file in `directory` that it imports, that would not get the user's file."""
    is_a_clone = (directory / "schemas" / "routed_experts.py").is_file()
    if is_a_clone or not any(_module_path(directory, name) for name in OWN_PACKAGES):
        return None
    unread, seen = [script], {script}
    while unread:
        file = unread.pop()
        for name in imported_names(file, directory):
            package = name.partition(".")[0]
            if package not in OWN_PACKAGES:
                new = set(files_that_run(directory, name)) - seen
                unread += new
                seen |= new
            elif (hidden := _module_path(directory, package)) and not _means_ours(name, directory):
                return f"{file} imports {hidden}, whose name is taken by rollbus's own package; rename it"
    return None


def _means_ours(name: str, directory: Path) -> bool:
    """Whether `name`, such as `schemas.errors`, is something that only rollbus has."""
    module = "/".join(name.split(".")[:2])
    return bool(_module_path(_ROOT, module)) and not _module_path(directory, module)


def _module_path(directory: Path, module: str) -> Path | None:
    if (file := directory / f"{module}.py").is_file():
        return file
    package = directory / module
    return package if package.is_dir() and any(package.glob("*.py")) else None
