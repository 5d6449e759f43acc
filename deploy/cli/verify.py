"""`rollbus verify`."""

from pathlib import Path

import click

from deploy.cli.options import directory_argument


@click.command()
@directory_argument
def verify(directory: Path) -> None:
    """Check a run's checkpoints and models against their checksums.

    DIR is a run's directory, or one checkpoint or model, which may have been copied elsewhere. Exits 1 if any is damaged.
    """
    from deploy.console.lines import printable
    from schemas.errors import EXIT_FAILED, DamageError, RunError
    from schemas.runtime.checksums import CHECKSUM_FILE, verify_directory
    from schemas.runtime.run_dir import RunDir

    run_dir, directories = RunDir(directory), [directory]
    if run_dir.holds_a_run:
        models = sorted([*run_dir.weights.glob("[0-9]*"), *run_dir.kept_models.glob("[!.]*")])
        directories = [*run_dir.saved_checkpoints().values(), *(p for p in models if p.is_dir() and not p.is_symlink())]
    verdicts = set()
    for path in directories:
        try:
            verdict, detail = "whole" if verify_directory(path, "") else f"has no {CHECKSUM_FILE}", ""
        except DamageError as damage:
            if not path.exists():  # A live run has deleted it meanwhile.
                continue
            verdict, detail = "damaged", f": {damage}"
        except OSError as error:
            raise RunError(f"cannot read {path}: {error}") from None
        click.echo(printable(f"{path}: {verdict}{detail}"))
        verdicts.add(verdict)
    if "damaged" in verdicts:
        raise click.exceptions.Exit(EXIT_FAILED)
    if "whole" not in verdicts:
        raise RunError(f"nothing in {directory} has checksums")
