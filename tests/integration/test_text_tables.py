"""Parquet, Arrow and CSV files that stand for far more than their size."""

import gzip
import itertools

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.support.capped import capped
from trainlane.data.images import parquet
from trainlane.data.io.streams import MAX_ROW
from trainlane.data.text import rows
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data


def repeated(value, count):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [value])


def write(path, **columns):
    if path.suffix == ".parquet":  # without its schema, a reader expands the dictionaries
        pyarrow.parquet.write_table(pyarrow.table(columns), path, compression="zstd", store_schema=False)
    else:
        pyarrow.feather.write_feather(pyarrow.table(columns), path, compression="zstd")
    return path


def lengths(path):
    return [len(row.fields["text"]) for row in rows.read(path, path.suffix[1:], bool, "")]


def in_one_list(values):
    return pyarrow.ListArray.from_arrays([0, 0, len(values)], values)


def messages():
    return in_one_list(pyarrow.StructArray.from_arrays([repeated("a" * 1_000_000, 25)], ["content"]))


COLUMNS = {
    "text": lambda: ["a", "a" * 25_000_000],
    "dictionary": lambda: pyarrow.array(["a", "a" * 25_000_000]).dictionary_encode(),
    "bytes": lambda: [b"a", bytes(25_000_000)],
    "messages": messages,
    "empty items": lambda: in_one_list(pyarrow.repeat(pyarrow.scalar(0, pyarrow.int8()), 9_000_000)),
    "map": lambda: pyarrow.array([[], [("k", "a" * 25_000_000)]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
}


@pytest.mark.parametrize(("column", "suffix"), list(itertools.product(COLUMNS, ["parquet", "arrow"])))
def test_the_row_limit_holds_however_a_column_is_stored(tmp_path, column, suffix):
    path = write(tmp_path / f"a.{suffix}", text=COLUMNS[column]())
    with pytest.raises(InputError, match=r"row 2 has [\d,]+ characters, and the limit is 16,777,216. Split"):
        lengths(path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_the_row_limit_counts_characters_and_not_bytes(tmp_path, suffix):
    assert lengths(write(tmp_path / f"a.{suffix}", text=["é" * MAX_ROW, "a"])) == [MAX_ROW, 1]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", text=repeated("a" * 8_000_000, 256))
    with pytest.raises(InputError, match="unpacks to more than its limit of 1 GiB plus 200 times"):
        capped(lengths, path, megabytes=1500)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_large_rows_are_read_a_few_at_a_time(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", text=repeated("a" * 4_000_000, 256))
    assert capped(lengths, path, megabytes=900) == [4_000_000] * 256


def test_a_row_too_large_even_to_measure_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", text=in_one_list(repeated("a" * 1_000_000, 4000)))
    with pytest.raises(InputError, match=r"has a row or a page that takes more memory .* 1 GiB plus 8 times"):
        capped(lengths, path, megabytes=600)


def test_rarer_arrow_types_are_measured_in_every_batch(tmp_path):
    texts = pyarrow.array(["a"] * 299 + ["a" * 17_000_000])
    kinds = pyarrow.array([0] * 299 + [1], pyarrow.int8())
    columns = (
        texts.cast(pyarrow.string_view()),
        pyarrow.RunEndEncodedArray.from_arrays([299, 300], texts[-2:]),
        pyarrow.FixedSizeListArray.from_arrays(texts, 1),
        pyarrow.UnionArray.from_sparse(kinds, [pyarrow.array(range(300)), texts]),
    )
    for number, column in enumerate(columns):
        with pytest.raises(InputError, match="row 300 has 17,000,00"):
            lengths(write(tmp_path / f"{number}.arrow", text=["a"] * 300, other=column))


def test_images_in_parquet_have_the_same_bounds(tmp_path):
    images = pyarrow.StructArray.from_arrays([repeated(bytes(60_000_000), 64)], ["bytes"])
    path = write(tmp_path / "a.parquet", image=images, label=[0, 1] * 32)
    with pytest.raises(InputError, match="unpacks to more than its limit"):
        capped(parquet.read, "parquet", path, Data(), tmp_path / "scratch", megabytes=1500)
    assert not (tmp_path / "scratch").stat().st_size


def test_a_csv_row_is_limited_over_all_its_lines(tmp_path):
    cell = '"' + ("a" * 1_000_000 + "\n") * 9 + '"'
    (path := tmp_path / "a.csv").write_bytes(gzip.compress(f"text,b\n{cell},b\n{cell},{cell}\n".encode(), 1))
    with pytest.raises(InputError, match="line 12 starts a row of over 16,777,216 characters"):
        list(rows.read(path, "csv", lambda cells: "text" in cells, ""))
