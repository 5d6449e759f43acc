"""Task files as people save them."""

import json

import datasets
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from producers.envs.tasks import read_tasks
from schemas.config.rollouts import EnvConfig
from schemas.errors import ConfigError

ROWS = [{"prompt": 'Say "é", twice;\nthen stop', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
CSV = 'prompt,answer\n"Say ""é"", twice;\nthen stop",007\nNA,1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path=None, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    tasks = read_tasks(EnvConfig(tasks=path, **settings), key="env.mine", needs_answer=True)
    return [{"prompt": task.prompt, "answer": task.answer} for _, task in tasks]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff\n" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.csv", CSV),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.jsonl", f"\n```json\n{JSONL}```"),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "My tasks,\n\n" + CSV.replace("prompt,answer", "Prompt, Answer ,") + ",\n\n"),
        ("a.csv", 'sep=;\nanswer;prompt\n007;"Say ""é"", twice;\nthen stop"\n1.50;NA'),
        ("a.tsv", 'prompt\tanswer\n"Say ""é"", twice;\nthen stop"\t007\nprompt\tanswer\nNA\t1.50\n'),
    ],
)
def test_every_way_of_saving_gives_the_same_tasks(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_so_do_parquet_and_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set" / "test.parquet")

    assert read(tmp_path / "set" / "test.parquet") == read(dataset=str(tmp_path / "set"), split="test") == ROWS


def test_a_cell_may_hold_messages_and_text_that_looks_like_a_list_stays_text(tmp_path):
    content = 'q,a\n"[{""role"": ""user"", ""content"": ""hi""}]",1\n"[1, 2]",2\n'

    tasks = read(tmp_path / "a.csv", content, prompt_column="q", answer_column="a")

    assert [task["prompt"] for task in tasks] == [[{"role": "user", "content": "hi"}], "[1, 2]"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,3\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + '"open,3\n', "line 5: unexpected end of data"),
        ("a.csv", CSV + "no answer,\n", "line 5: the column 'answer' .* is empty"),
        ("a.csv", "question,answer\n1,2", "line 1: no column 'prompt'.*question"),
        ("a.csv", "prompt,answer,answer\n1,2,3", "'answer' appears twice"),
        ("a.csv", CSV.encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", CSV.replace("é", "e").encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", JSONL + '{"prompt": "a", "prompt": "b"}', "line 3: the key 'prompt' appears twice"),
        ("a.jsonl", JSONL + '{"prompt": "a", "answer": NaN}', "line 3: .* is empty"),
        ("a.json", json.dumps([*ROWS, 3]), "item 3: a task is an object"),
        ("a.csv", f"```\n{CSV}one, two,3\n```", "line 6: 3 cells"),
        ("a.csv", f"Here it is:\n```csv\n{CSV}```\n", "line 2: a Markdown code fence"),
        ("a.jsonl", f"```json\n{JSONL}```\nAnything else?", "line 1: a Markdown code fence"),
        ("a.jsonl", JSONL + "// the end", "line 3: .*JSON has no comments"),
        ("a.jsonl", '{"prompt": "a",\n}', "a comma must not come last|Illegal trailing comma"),
        ("a.jsonl", '{"prompt":\u00a0"a"}', "line 1: .*NO-BREAK SPACE"),
        ("a.parquet", CSV, "not a Parquet file"),
        ("a.xlsx", "", "tasks come from a .jsonl"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name, content)


PAST_A_LIMIT = {
    "line 1: more than 16384 columns": ("a.csv", "prompt,answer," + ",".join(f"c{n}" for n in range(40_000))),
    "line 3: more than 16384 columns": ("a.jsonl", JSONL + json.dumps(dict.fromkeys(range(20_000)))),
    "the key 'k1' appears twice": ("a.jsonl", "{" + "".join(f'"k{n}":1,' for n in range(40_000)) + '"k1":1}'),
    "line 1: .* more than 64 deep": ("a.json", "[" * 100_000 + "]" * 100_000),
    "line 3: .* more than 64 deep": ("a.jsonl", JSONL + '{"images": ' + "[" * 600 + "]" * 600 + "}"),
    "at most 1000000 characters": ("a.tsv", "prompt\tanswer\n[" + "{'role': 'user'}," * 100_000 + "]\t1"),
    "no column 'prompt' .* found only 0, 1": ("a.jsonl", json.dumps(dict.fromkeys(range(10_000)))),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_a_short_line(tmp_path, message):
    name, content = PAST_A_LIMIT[message]

    with pytest.raises(ConfigError, match=message) as refusal:
        read(tmp_path / name, content)

    assert len(str(refusal.value)) < 1000


def test_parquet_with_too_many_rows_or_a_repeated_column_is_refused(tmp_path, monkeypatch):
    path, column = tmp_path / "a.parquet", pyarrow.array(["1", "2"])
    pyarrow.parquet.write_table(pyarrow.table([column] * 3, names=["prompt", "answer", "answer"]), path)

    with pytest.raises(ConfigError, match="the column 'answer' appears twice"):
        read(path)
    monkeypatch.setattr("producers.envs.tables.MAX_PARQUET_ROWS", 1)
    with pytest.raises(ConfigError, match="has 2 rows, and the limit is 1"):
        read(path)


def test_messages_that_pandas_wrote_into_a_cell_are_messages(tmp_path):
    [task] = read(tmp_path / "a.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'hi'}]\",1\n")

    assert task["prompt"] == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer,,\nWhat is 1,000 + 1?,1001,\n", "line 2: 4 cells under 2 columns"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": null}], "answer": 1}', "text content"),
        ("a.jsonl", '{"prompt": "2 + 2", "answer": ["4"]}', "needs text or a number"),
        ("a.jsonl", '{"prompt": "2 + 2", "answer": ""}', "needs text or a number"),
    ],
)
def test_what_would_train_on_the_wrong_thing_is_refused(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name, content)


def test_an_answer_column_that_is_named_must_exist_under_any_reward(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)

    with pytest.raises(ConfigError, match="no column 'solution'"):
        read_tasks(EnvConfig(tasks=tmp_path / "a.csv", answer_column="solution"), key="env.mine", needs_answer=False)


def test_a_dataset_that_was_saved_to_disk_is_read_in_both_forms(tmp_path):
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)

    assert read(dataset=str(tmp_path), split="test") == read(dataset=str(tmp_path / "test")) == ROWS


def in_every_format(directory, rows):
    """The settings that read `rows` from JSON Lines, from Parquet and from a dataset."""
    (directory / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "a.parquet")
    datasets.Dataset.from_parquet(str(directory / "a.parquet"), cache_dir=directory).save_to_disk(directory / "set")
    return [{"path": directory / "a.jsonl"}, {"path": directory / "a.parquet"}, {"dataset": str(directory / "set")}]


def called(arguments, **message):
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return [{"role": "assistant", **message, "tool_calls": [call]}, {"role": "tool", "content": "3", "name": "look_up"}]


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_tool_calls_and_a_prefill_are_the_same_in_every_format(tmp_path, form):
    question, prefill = {"role": "user", "content": "Plums?"}, {"role": "assistant", "content": "There are"}
    first = [question, *called(form({"item": "plum", "where": [{"shop": 1}, {"town": "Ely"}]}), content=""), prefill]
    second = [question, *called(form({"sku": 4}), content=None)]
    no_content = [question, *called(form({"sku": 4}))]
    rows = [{"prompt": prompt, "answer": "3"} for prompt in (first, second, no_content)]

    for settings in in_every_format(tmp_path, rows):
        assert [task["prompt"] for task in read(**settings)] == [first, second, second]


def test_a_null_argument_that_json_spells_out_is_kept(tmp_path):
    row = {"prompt": called({"limit": None}, content=""), "answer": "3"}

    assert read(tmp_path / "a.jsonl", json.dumps(row)) == [row]


@pytest.mark.parametrize(
    ("column", "empty", "filled"),
    [
        ("images", [], [{"bytes": None, "path": "cat.png"}]),
        ("images", None, ["cat"]),
        ("videos", [], [{"type": "video", "video": "file:///cat.mp4"}]),
        ("image", {"bytes": None, "path": None}, {"bytes": "iVBORw0K", "path": None}),
        ("Image", "python:3.11", "pictures/cat.JPG"),
        ("image", "", "data:image/png;base64,iVBORw0K"),
    ],
)
def test_a_row_with_images_is_refused_and_an_empty_column_is_not(tmp_path, column, empty, filled):
    rows = [{"prompt": "What is it?", "answer": "a cat", column: value} for value in (empty, filled)]

    for settings in in_every_format(tmp_path, rows):
        with pytest.raises(ConfigError, match=f"(line|row) 2: the column '{column}' holds"):
            read(**settings)


def test_an_image_that_a_dataset_decodes_is_refused(tmp_path):
    rows = [{"prompt": "<image>", "answer": "black", "image": image} for image in (None, PIL.Image.new("L", (1, 1)))]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path)

    with pytest.raises(ConfigError, match="row 2: the column 'image' holds images"):
        read(dataset=str(tmp_path))


def test_an_image_part_is_refused_and_text_parts_are_not(tmp_path):
    text, image = {"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "cat.png"}}
    rows = [{"prompt": [{"role": "user", "content": parts}], "answer": "a cat"} for parts in ([text], [text, image])]

    for settings in in_every_format(tmp_path, rows):
        with pytest.raises(ConfigError, match=r"(line|row) 2: message 1 has a part of type 'image_url'"):
            read(**settings)
