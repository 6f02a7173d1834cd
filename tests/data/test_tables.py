"""Each file, as people save it, gives the clean file's rows."""

import gzip
import json

import openpyxl
import pandas as pd
import pytest

from jgemma import JGemmaError
from jgemma.data.readers import read_rows
from jgemma.data.shapes import recognise

CELLS = [["007", "NA"], ["1e3", 'a, "b";\nc'], ["é", "x" * 200_000]]
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in CELLS]


def documents(data):
    return [recognise(row.value)[1] for row in read_rows(data)]


def csv_text(mark=","):
    return pd.DataFrame(ROWS).to_csv(index=False, sep=mark)


FORMS = {
    "clean.csv": csv_text(),
    "marked.csv": "\ufeff" + csv_text().replace("\n", "\r\n"),
    "semicolons.csv": csv_text(";"),
    "tabs.tsv": csv_text("\t"),
    "tabs.csv": csv_text("\t"),
    "titled.csv": "Our data,\n\n" + csv_text().replace("prompt,completion", " Prompt ,COMPLETION"),
    "titled_semicolons.csv": "Tickets, 2026\n" + csv_text(";") + "\n;\n",
    "rows.csv.gz": csv_text(),
    "rows.jsonl.gz": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_text_forms(name, tmp_path):
    content = FORMS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert documents(tmp_path / name) == documents(tmp_path) == documents(ROWS)


def test_one_column_may_hold_any_separator_but_the_comma(tmp_path):
    (tmp_path / "one.csv").write_text("text\na; b\tc\n")
    assert documents(tmp_path / "one.csv") == documents([{"text": "a; b\tc"}])


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    for cells in (["Our data"], [], ["Prompt", "Completion"], *CELLS[:2], [], [7, 0]):
        book.active.append(cells)
    book.create_sheet("Notes")
    book.save(path)
    assert documents(path) == documents([*ROWS[:2], {"prompt": "7", "completion": "0"}])
    book["Notes"].append(["Draft"])
    book.save(path)
    with pytest.raises(JGemmaError, match=r"several sheets \(Sheet, Notes\)"):
        documents(path)


def test_parquet_a_data_frame_and_geminis_shape(tmp_path):
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Hello")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}, ROWS[0]]
    pd.DataFrame(rows, columns=["messages", *ROWS[0]]).to_parquet(tmp_path / "rows.parquet")
    assert documents(tmp_path / "rows.parquet") == documents(rows)
    assert documents(pd.read_parquet(tmp_path / "rows.parquet")) == documents(rows)
    contents = [
        {"role": "user", "parts": [{"text": "Hi"}]},
        {"role": "model", "parts": [{"text": "Hel"}, {"text": "lo"}]},
    ]
    gemini = {"systemInstruction": {"parts": [{"text": "Be brief"}]}, "contents": contents}
    assert documents([gemini]) == documents(rows[:1])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"prompt,prompt\na,b\n", "line 1: Two columns"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: The row has 3 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: The quoting"),
        ("a.csv", b"prompt,completion\na,caf\xe9\n", "line 2: The file is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "Cannot read"),
        ("a.xlsx", b"text", "not an Excel workbook"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
    ],
)
def test_faults_name_the_cause_and_the_place(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JGemmaError, match=cause):
        documents(tmp_path / name)
