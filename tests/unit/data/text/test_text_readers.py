"""Text files as people keep them: each gives the clean file's rows, or a message that names the cause."""

import bz2
import contextlib
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_models import write_rows
from trainlane.data.io import json_rows
from trainlane.data.io.streams import MAX_ROW
from trainlane.data.text.corpus import Corpus
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.settings.sections.data import Data

PAIRS = [("Who is Bond?", "007"), ("Café, or tea?", "NA"), ("Two\nlines", 'Say "hi"'), ("Price?", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\nWho is Bond?,007\n"Café, or tea?",NA\n"Two\nlines","Say ""hi"""\nPrice?,1.50\n'
SEMICOLONS = 'question;answer\nWho is Bond?;007\nCafé, or tea?;NA\n"Two\nlines";"Say ""hi"""\nPrice?;1.50\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)


def contents(examples):
    return [example.text or tuple(message["content"] for message in example.messages) for example in examples]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        """Every example of one file, in its order."""
        for split in ("train", "test"):
            path = tmp_path / f"{split}-{name}"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Corpus(tmp_path, Data(**options)).examples("train"))

    return read


def columnar(write):
    sink = pyarrow.BufferOutputStream()
    write(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


SAME = {
    "plain.csv": CSV,
    "capitals.CSV": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "blank.csv": "\n" + CSV.replace("007\n", "007\n\n,\n  \n") + "\n\n",
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "unicode-text.csv": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title.csv": "Answer\nExported by us, today\n\n" + CSV,
    "header.csv": CSV.replace("question,answer", " Question ,ANSWER,"),
    "joined.csv": CSV.replace("Price", "\ufeffquestion,answer\nPrice"),
    "plain.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "keys.jsonl": LINES.replace('"answer"', '"Answer "'),
    "array.jsonl": ARRAY,
    "array.json": ARRAY.encode("utf-8-sig"),
    "lines.json": LINES,
    "misnamed.txt": LINES,
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.json.xz": lzma.compress(ARRAY.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.parquet": columnar(pyarrow.parquet.write_table),
    "a.parquet.gz": gzip.compress(columnar(pyarrow.parquet.write_table)),
    "file.arrow": columnar(pyarrow.feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_come_from(read, name):
    assert contents(read(name, SAME[name])) == PAIRS


BROKEN = {
    "code-page.csv": (CSV.encode("cp1252"), "line 3 is not UTF-8.*Windows-1252"),
    "nul.csv": (CSV.replace("007", "007\0"), "line 2 holds a NUL"),
    "comma.csv": (CSV + "One, two,three\n", "line 7 has 3 cells, but the header has 2"),
    "quote.csv": (CSV + '"Open,end\nNext,row\n', "line 7 is not valid CSV"),
    "twice.csv": ("question,answer,answer\na,b,c\n", "names the column 'answer' twice"),
    "fields.csv": ("q,a\n1,2\n", "Its fields are: q, a. Set data.text_field"),
    "empty.csv": ("question,answer\n", "has no rows"),
    "cut.jsonl": (LINES + '{"question": "a\n' + LINES, "train-cut.jsonl, line 5 is not valid JSON"),
    "cut.json": (ARRAY[:-1], "ends inside its array"),
    "twice.jsonl": (LINES + '{"answer": 1, "answer": 2}', "line 5 .* 'answer' is given twice"),
    "missing.jsonl": (LINES + '{"question": "a", "reply": "b"}', "line 5 has no field 'answer'.*: question, reply"),
    "strings.json": ('["a", "b"]', "line 1 has .* where a row should be"),
    "list.jsonl": ('{"question": "a", "answer": ["b"]}', "line 1: the field 'answer' should be text"),
    "surrogate.jsonl": ('{"text": "\\ud800"}', "half of a Unicode surrogate pair"),
    "role.jsonl": ('{"messages": [{"role": "robot", "content": "a"}]}', "has the role 'robot'"),
    "no-role.jsonl": ('{"messages": [{"content": "a"}]}', "a message without a role"),
    "shifted.jsonl": ('{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}', "shifted by one"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "nest too deeply"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    "cut.parquet": (SAME["a.parquet"][:-20], "cannot be read as Parquet"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "sheet.xlsx": (b"PK\x03\x04", "Save its sheet as 'CSV UTF-8'"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_the_cause_is_named_for(read, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    ["a", "café", "\x1b[0m\x01", *("x" * size + "😀" for size in (*range(508, 513), *range(1018, 1025)))],
    ids=len,
)
def test_unicode_is_read_however_short_and_wherever_its_first_kilobyte_ends(read, encoding, text):
    assert contents(read("a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize("text", ["a\ncafé\n", "ab\ncafé\n", "ab\nGröße\n" * 200, "a" * 2000 + "\nété"], ids=len)
def test_a_code_page_is_never_taken_for_utf_16(read, text):
    with pytest.raises(InputError, match=r"line 2 is not UTF-8.*data\.encoding"):
        read("a.txt", text.encode("latin-1"))


def test_a_stray_nul_is_not_taken_for_utf_16(read):
    with pytest.raises(InputError, match=r"line 1 holds a NUL.*data\.encoding"):
        read("a.txt", "a\0b,c\nhello there\n")


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl", "misnamed.txt"])
def test_the_declared_encoding_applies_to_files_without_a_mark(read, name, saved_as):
    assert contents(read(name, SAME[name].encode(saved_as), encoding="cp1252")) == PAIRS


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_plain_text_in_a_declared_encoding(read, encoding):
    assert contents(read("a.txt", "日本語\n東京\n".encode(encoding), encoding=encoding)) == ["日本語", "東京"]


def test_bytes_outside_the_declared_encoding_are_refused_with_their_line(read):
    with pytest.raises(InputError, match=r"line 2 is not CP1252.*data\.encoding"):
        read("a.txt", b"a\n\x81\n", encoding="cp1252")


@pytest.mark.parametrize("encoding", ["ansi-ish", "hex", "rot13", "idna", "undefined"])
def test_an_encoding_must_be_one_of_pythons_for_text(encoding):
    with pytest.raises(InputError, match=r"(?s)data\.encoding.*Python's text encodings"):
        load("lora", [f"data.encoding={encoding}"])


def test_the_encoding_is_in_a_datasets_key_only_when_set():
    unset = load("lora").dataset_options()
    assert "encoding" not in unset
    assert load("lora", ["data.encoding=cp1252"]).dataset_options() == unset | {"encoding": "cp1252"}


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"text": "'), ("a.csv.gz", b"text\n")])
def test_an_endless_line_is_refused_in_bounded_memory(read, name, start):
    content = gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 1024  # a gigabyte
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="row of over 16,777,216 characters"):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_ROW
    finally:
        tracemalloc.stop()


def test_empty_cells_make_empty_examples(read):
    assert contents(read("a.csv", "question,answer\na,\n,b\nc,d\n")) == [(), (), ("c", "d")]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "a", "id": 1}, {}, "a"),
        ({"body": "a", "text": "b"}, {"text_field": "body"}, "a"),
        ({"instruction": "a", "input": "b", "output": "c", "text": "d"}, {}, ("a\n\nb", "c")),
        ({"instruction": "a", "input": "", "output": "c"}, {}, ("a", "c")),
        ({"input": "a", "output": "b"}, {}, ("a", "b")),
        ({"system": "s", "prompt": "a", "completion": "b"}, {}, ("s", "a", "b")),
        ({"q": "a", "My Reply": 7}, {"prompt_field": "q", "response_field": "my_reply"}, ("a", "7")),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, {}, ("a",)),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {}, ("a", "b")),
    ],
)
def test_shapes(read, row, options, expected):
    assert contents(read("a.jsonl", json.dumps(row), **options)) == [expected]


def test_tokens_keep_their_labels_and_lose_their_padding(read):
    row = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}
    (example,) = read("a.jsonl", json.dumps(row))
    assert example.tokens.tolist() == [[5, 6, 7], [-100, 6, 7]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_field": "body"}, "no field 'body', which data.text_field names. Its fields are: question, answer"),
        ({"eval_fraction": 0.3}, "data.eval_fraction does not apply"),
    ],
)
def test_an_option_that_does_not_fit_the_data_is_refused(read, options, message):
    with pytest.raises(InputError, match=message):
        read("a.jsonl", LINES, **options)


@pytest.mark.parametrize(
    ("text", "expected"), [("a\r\nb\r\n\r\n\r\nc", ["a\nb", "c"]), ("\na\nb\nc\n\n", ["a", "b", "c"])]
)
def test_plain_text_is_cut_into_paragraphs_or_else_lines(read, text, expected):
    assert contents(read("a.txt", text)) == expected


def test_plain_text_without_line_breaks_loses_nothing(read):
    text = " ".join(map(str, range(40_000)))
    passages = contents(read("a.txt", text))
    assert len(passages) > 2 and "".join(passages) == text


@pytest.mark.parametrize(
    ("names", "train", "evaluation"),
    [
        (["train.jsonl", "test.jsonl", "README.md", "._train.jsonl"], [0], [1]),
        (["train-0.jsonl", "train-1.jsonl", "validation.jsonl", "test.jsonl"], [0, 1], [2]),
        (["wrap/train/a.jsonl", "wrap/val/a.jsonl"], [0], [1]),
        (["wiki.train.jsonl", "wiki.test.jsonl"], [0], [1]),
        (["blood_test.jsonl", "notes.jsonl"], [0, 1], []),
    ],
)
def test_a_folders_splits(tmp_path, names, train, evaluation):
    paths = [write_rows(tmp_path / name, ROWS) for name in names]
    layout = Corpus(tmp_path, Data()).layout
    assert (layout.train, layout.eval) == ([paths[n] for n in train], [paths[n] for n in evaluation])


def test_one_split_in_two_formats_is_not_trained_on_twice(tmp_path):
    (tmp_path / "train.csv").write_text(CSV)
    (tmp_path / "train.jsonl").write_text(LINES)
    with pytest.raises(InputError, match="the same data twice"):
        Corpus(tmp_path, Data())
    assert Corpus(tmp_path, Data(format="csv")).layout.unused == ["train.jsonl"]


def test_held_out_rows_are_never_trained_on(tmp_path):
    file = write_rows(tmp_path / "all.jsonl", [{"text": str(number)} for number in range(100)])

    def splits(**options):
        corpus = Corpus(file, Data(eval_fraction=0.2, **options))
        return [set(contents(corpus.examples(split))) for split in ("train", "eval")]

    train, held = splits()
    assert len(train) + len(held) == len(train | held) == 100 and 12 <= len(held) <= 28
    few, same = splits(max_samples=10)
    assert len(few) == 10 and few < train and same == held
    assert splits(seed=1)[1] != held


@given(st.lists(st.text(max_size=20), max_size=5), st.sampled_from([None, 0, 2]), st.booleans())
def test_json_is_read_alike_wherever_its_parts_end(tmp_path_factory, texts, indent, as_array):
    rows, path = [{"text": text, "more": [1, None, True]} for text in texts], tmp_path_factory.getbasetemp() / "a.json"
    values = [rows] if as_array else rows
    path.write_text("\n".join(json.dumps(value, indent=indent) for value in values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_STEP", 7)
        assert [row.fields for row in json_rows.read(path, "")] == rows


@given(st.sampled_from(["plain.csv", "plain.jsonl", "array.jsonl"]), st.integers(0, 150), st.binary(max_size=4))
def test_a_damaged_file_never_gives_a_traceback(tmp_path_factory, name, place, noise):
    path, clean = tmp_path_factory.getbasetemp() / name, SAME[name].encode()
    path.write_bytes(clean[:place] + noise + clean[place + 1 :])
    with contextlib.suppress(InputError):
        corpus = Corpus(path, Data())
        assert len([*corpus.examples("train"), *corpus.examples("eval")]) == sum(corpus.sizes.values())
