"""Writing a run's rollouts as a Parquet file, in bounded memory."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bus.recording.evaluations import read_summaries
from bus.recording.fates import Fate
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.evaluations import find_summaries
from deploy.inspection.export import fates_to_export
from deploy.inspection.long_reads import rare_collections
from deploy.inspection.rows import SEPARATOR, GroupRows, RolloutRow, RowMaker
from schemas.errors import RunError
from schemas.events import GroupDropped
from schemas.runtime.files import sync, writing
from schemas.runtime.run_dir import RunDir

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "step": pa.int64(),
        "group": pa.int64(),
        "rollout": pa.int64(),
        "env": pa.string(),
        "task": pa.int64(),
        "split": pa.string(),
        "reward": pa.float64(),
        "metrics": pa.map_(pa.string(), pa.float64()),
        "advantage": pa.float64(),
        "passed": pa.bool_(),
        "trained": pa.bool_(),
        "masked": pa.bool_(),
        "dropped": pa.string(),
        "drop_detail": pa.string(),
        "finish_reason": pa.string(),
        "turns": pa.int64(),
        "prompt_tokens": pa.int64(),
        "sampled_tokens": pa.int64(),
        "tokens": pa.int64(),
        "weights": pa.list_(pa.string()),
        "weights_step": pa.int64(),
        "engines": pa.list_(pa.string()),
        "prompt": pa.string(),
        "answer": pa.string(),
        "fields": pa.string(),
        "completion": pa.string(),
        "text": pa.string(),
    }
)
"""A column may be added. None is removed, or changes its type or its meaning."""

_LONG_TEXTS = "drop_detail", "prompt", "answer", "fields", "completion", "text"
_BATCH_BYTES = 16 << 20
"""About how much the rows take that are decoded at once."""
_BYTES_OF_A_ROW, _BYTES_OF_A_TOKEN = 2000, 64
_ROW_GROUP_BYTES = 32 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")


def export_parquet(
    run_dir: RunDir, out: Path, *, step: int | None, only_evaluations: bool, only_given_up: bool, warn: Warn
) -> int:
    """Write the rollouts to the new file `out`, and return the number of rows. With `step`, only the rows of that step."""
    if os.path.lexists(out):
        raise _exists(out)
    history = None if only_evaluations else History(run_dir, warn)
    groups = _choose_groups(history, step, only_given_up=only_given_up) if history else []
    if only_evaluations:
        summaries = find_summaries(run_dir, step)
    else:
        summaries = [each for each in read_summaries(run_dir) if step in (None, each.step) and not only_given_up]
    maker = RowMaker.of_run(run_dir, warn)
    rows = chain(maker.of_groups(history, groups) if history else [], *map(maker.of_evaluation, summaries))
    with _new_file(out) as draft, rare_collections():
        count = _write(draft, (_table(batch, maker.tokenizer) for batch in _batches(rows)))
    maker.warn_of_gaps()
    return count


def _choose_groups(history: History, step: int | None, *, only_given_up: bool) -> Iterable[Fate]:
    if step == 0:  # It has only an evaluation.
        return []
    chosen = fates_to_export(history, step)
    return (fate for fate in chosen if not only_given_up or isinstance(fate.result, GroupDropped))


def _batches(groups: Iterable[GroupRows]) -> Iterator[list[GroupRows]]:
    batch: list[GroupRows] = []
    size = 0
    for group in groups:
        batch.append(group)
        shared = sum(len(each or "") for each in (group.prompt, group.answer, group.fields, group.drop_detail))
        for row in group.rollouts:
            size += _BYTES_OF_A_ROW + shared + (row.tokens or len(row.text or "")) * _BYTES_OF_A_TOKEN
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _table(groups: list[GroupRows], tokenizer: "Tokenizer | None") -> pa.Table:
    rows = [row for group in groups for row in group.rollouts]
    if tokenizer:
        _decode([row for row in rows if row.sample_ids], tokenizer)
    group_of_row = pa.array(np.repeat(np.arange(len(groups)), [len(group.rollouts) for group in groups]))
    columns = []
    for field in SCHEMA:
        if field.name in RolloutRow.__struct_fields__:
            columns.append(_column(rows, field))
        else:
            columns.append(_column(groups, field).take(group_of_row))
    return pa.table(columns, schema=SCHEMA)


def _decode(rows: list[RolloutRow], tokenizer: "Tokenizer") -> None:
    """Fill in the rows' texts. The tokenizer spreads one call over all cores."""
    sequences = [ids for row in rows for ids in (*row.sample_ids, *row.turn_ids)]
    texts = iter(tokenizer.decode_batch(sequences, skip_special_tokens=False))
    for row in rows:
        row.text = SEPARATOR.join(islice(texts, len(row.sample_ids)))
        row.completion = SEPARATOR.join(islice(texts, len(row.turn_ids)))


def _column(records: list[GroupRows] | list[RolloutRow], field: pa.Field) -> pa.Array:
    """NaN becomes null, since SQL takes NaN for the largest number."""
    values = list(map(attrgetter(field.name), records))
    try:
        return pa.array(values, field.type, from_pandas=True)
    except UnicodeEncodeError:
        return pa.array(list(map(_valid_unicode, values)), field.type, from_pandas=True)


def _valid_unicode(value: Any) -> Any:
    if isinstance(value, dict):
        return {_valid_unicode(name): number for name, number in value.items()}
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value


def _write(path: Path, tables: Iterable[pa.Table]) -> int:
    # The writer holds each row group's statistics until the end, and those of texts are large and of no use.
    with_statistics = [name for name in SCHEMA.names if name not in _LONG_TEXTS]
    count, waiting = 0, []
    with pq.ParquetWriter(path, SCHEMA, compression="zstd", write_statistics=with_statistics) as writer:
        for table in tables:
            waiting.append(table)
            count += table.num_rows
            if sum(each.nbytes for each in waiting) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting = []
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
    return count


@contextmanager
def _new_file(out: Path) -> Iterator[Path]:
    """Give the path of a draft, which becomes `out` if the block succeeds and there is still no such file."""
    draft = out.with_name(f".rollbus-export-{secrets.token_hex(4)}")
    with writing(out):
        draft.touch(exist_ok=False)
        try:
            yield draft
            sync(draft)
            try:
                os.link(draft, out)  # Unlike a rename, this fails if the name is taken.
            except OSError:
                if os.path.lexists(out):
                    raise _exists(out) from None
                draft.rename(out)  # The file system has no hard links.
        finally:
            draft.unlink(missing_ok=True)


def _exists(out: Path) -> RunError:
    return RunError(f"{out} exists; choose another --out, or delete it")
