"""Properties of the readers of task files. `tests/fuzz` has their mutations."""

import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from producers.envs.tables import read_rows
from schemas.errors import ConfigError

PIECES = [*"a7 ,;|\t\n\"'\\[]{}é日🙂\u2028\x0c", "```", "\n```\n", "prompt", "NA", '""']


def random_rows(rng):
    """Cells begin and end with a letter, since a table's cells lose the spaces at their ends."""
    names = rng.sample(["prompt", "answer", "a b", "日本"], 4)
    return [
        {name: f"x{''.join(rng.choices(PIECES, k=rng.randrange(8)))}y" for name in names}
        for _ in range(rng.randint(1, 6))
    ]


def write(path, rows, rng):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline=rng.choice(["\n", "\r\n"])) as file:
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        if path.suffix == ".json":
            json.dump(rows, file, **style)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row, **style) + "\n" for row in rows)
        else:
            delimiter = "\t" if path.suffix == ".tsv" else rng.choice(",;|\t")
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter, quoting=quoting, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def read(path):
    return [row for _, row in read_rows(path, column="prompt")]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_any_text_comes_back_from_any_dialect(tmp_path, suffix):
    rng, path = random.Random(0), tmp_path / f"tasks{suffix}"
    for _ in range(100):
        write(path, rows := random_rows(rng), rng)

        assert read(path) == rows


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_a_file_that_is_cut_short_gives_whole_rows_or_is_refused(tmp_path, suffix):
    rng, path = random.Random(0), tmp_path / f"tasks{suffix}"
    for _ in range(100):
        write(path, rows := random_rows(rng), rng)
        path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])
        try:
            found = read(path)
        except ConfigError:
            continue

        assert found == rows[: len(found)]
