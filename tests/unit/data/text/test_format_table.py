from typing import get_args

import pytest

from trainlane.data.text import files
from trainlane.data.text.rows import FORMATS
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data


def test_every_text_format_can_be_named_in_the_settings():
    assert set(FORMATS) <= set(get_args(Data.model_fields["format"].annotation))


def test_no_extension_stands_for_two_formats():
    extensions = [extension for known in FORMATS.values() for extension in known.extensions]
    assert len(extensions) == len(set(extensions))


@pytest.mark.parametrize("data", ["book.txt", "questions.csv"])
@pytest.mark.parametrize("other", ["metadata.xml", "config.yaml", "index.html"])
def test_what_often_lies_beside_data_is_not_taken_for_it(tmp_path, data, other):
    for name in (data, other):
        (tmp_path / name).write_text("text\nsome words\n")
    layout = files.find(tmp_path, "auto")
    assert (layout.train, layout.unused) == ([tmp_path / data], [other])


def test_an_unpacked_workbook_is_named_as_one(tmp_path):
    (tmp_path / "xl").mkdir()
    for name in ("[Content_Types].xml", "xl/workbook.xml"):
        (tmp_path / name).write_text("<a/>")
    with pytest.raises(InputError, match="Excel workbook"):
        files.find(tmp_path, "auto")
