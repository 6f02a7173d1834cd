import json

import pytest

from jgemma.data import files, readers
from jgemma.errors import JGemmaError

ROWS = [{"text": "é\u2028\n]"}, {"text": "b", "more": [1.5, {"x": None}]}, {"text": "c"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture(params=[1, 1 << 20], autouse=True)
def block(request, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", request.param)
    monkeypatch.setattr(files, "_LONG_LINE", request.param)


def read(path):
    return [row.value for row in readers.read_rows(path)]


@pytest.mark.parametrize("name", ["a.json", "a.JSONL"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n\ufeff".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_ways_of_saving_agree(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ROWS


def test_rows_of_a_list_know_their_lines(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": "a"}] * 3, indent=2))
    places = [row.place for row in readers.read_rows(path)]
    assert places == [f"{path}, line {line}" for line in (2, 5, 8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": oops}\n', "line 3: The row is not valid JSON"),
        (b'{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: The row is not valid JSON"),
        (b'{"a": 1}\n{"a": \n', "line 2: The file ends in the middle"),
        (b'[\n{"a": 1},\n{"a": 2}', "line 3, row 2: The file ends before"),
        (b'[\n{"a": 1}\n{"a": 2}]', "line 3: A comma is missing"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', "line 2: The file is not UTF-8"),
        (b'[{"a": 1}, {"a": true}, {"a": oops}]', "line 1, row 3: The row is not valid JSON"),
        (b"[" * 200_000, "line 1: The row is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(JGemmaError, match=f"a.jsonl, {message}"):
        read(tmp_path / "a.jsonl")


def test_a_folder_is_read_in_order_without_hidden_files(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "c.txt").write_bytes(b"\xef\xbb\xbf2\r\n")
    for name in ("a.jsonl", ".a.jsonl", "README.md"):
        (tmp_path / name).write_text('{"text": "one"}')
    assert read(tmp_path) == [{"text": "one"}, {"text": "2\n"}]


def test_what_cannot_be_read_is_explained(tmp_path):
    (tmp_path / "a.pdf").touch()
    for data, cause in [
        (tmp_path, "no data files"),
        (tmp_path / "a.pdf", "must end in"),
        (tmp_path / "b.json", "no file or folder"),
        ({"train": []}, "one split"),
    ]:
        with pytest.raises(JGemmaError, match=cause):
            read(data)
