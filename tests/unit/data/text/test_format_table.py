from typing import get_args

from trainlane.data.text.rows import FORMATS
from trainlane.settings.sections.data import Data


def test_every_text_format_can_be_named_in_the_settings():
    assert set(FORMATS) <= set(get_args(Data.model_fields["format"].annotation))


def test_no_extension_stands_for_two_formats():
    extensions = [extension for known in FORMATS.values() for extension in known.extensions]
    assert len(extensions) == len(set(extensions))
