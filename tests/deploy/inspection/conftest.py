import itertools

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from deploy.cli.main import main
from tests.deploy.inspection.written_run import eventful_run


@pytest.fixture
def run(tmp_path):
    return eventful_run(tmp_path)


@pytest.fixture
def export(tmp_path):
    """A function that exports a directory as Parquet, and returns its rows and its warnings."""
    numbers = itertools.count()

    def export(directory, *options):
        out = tmp_path / f"{next(numbers)}.parquet"
        result = CliRunner().invoke(main, list(map(str, ["export", directory, "--out", out, *options])))
        assert result.exit_code == 0, result.output or repr(result.exception)
        rows = pq.read_table(out).to_pylist()
        assert result.stdout == f"wrote {len(rows):,} rows to {out}\n"
        return rows, result.stderr

    return export
