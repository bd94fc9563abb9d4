"""Where the data is, and how it becomes shards."""

from typing import Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from trainlane.settings.fields import IMAGE, TEXT, Digests, Names, Section, Size, setting


class Weighted(Section):
    source: str = Field(min_length=1)
    weight: float = Field(1.0, gt=0)


class Data(Section):
    # Where the data lies may change between runs. What it holds is compared by the dataset's digest.
    source: str = setting(
        "",
        "A folder, file, archive, brace pattern of tars, URL, `s3://` or `hf://` address; "
        "or `synthetic`, to measure a model without loading.",
        free=True,
        old="--data_path DATA_PATH TRAINING_DATA_PATH",
    )
    mix: list[Weighted] = setting(
        [],
        "[Several sources](data.md#mixing-sources) instead, as in `[{source: a, weight: 3}, {source: b}]`.",
        free=True,
    )
    eval_source: str = setting(
        "",
        "A fixed evaluation set, in any form that `source` takes. It replaces the source's own, or the held-out share.",
        free=True,
    )
    sha256: Digests = setting(
        "", "The source's checksum, or a mapping from file name to checksum for a folder.", free=True
    )
    mirrors: Names = setting([], "Addresses to try when the source fails.", free=True)
    secret: str = setting(
        "", "On a cluster, the secret with the source's credentials: a data connection, or `HF_TOKEN`.", free=True
    )
    format: Literal[
        "auto",
        "folders",
        "idx",
        "cifar10",
        "cifar100",
        "webdataset",
        "jsonl",
        "json",
        "csv",
        "parquet",
        "arrow",
        "text",
    ] = setting("auto", "How the source is laid out.", free=True, keyed=True)
    encoding: str = setting(
        "",
        "The encoding of text data, label tables and class maps that have no byte-order mark, such as `cp1252`. "
        "Unset: UTF-8 or UTF-16.",
        free=True,
        keyed=True,
    )
    kind: Literal["auto", "images", "text", "files"] = setting(
        "auto",
        "What your own task or script gets. `auto` is `images`, but `text` for `causal-lm`; "
        "`files` is the source as it is.",
    )
    classes: list[str] = setting([], "Class names for a format that holds only numbers.", only=IMAGE, keyed=True)
    class_map: str = setting("", "A file of `class_name label_id` lines.", only=IMAGE, free=True)
    image_field: str = setting(
        "", "The column or tar member that holds the image. Unset: detected.", only=IMAGE, keyed=True
    )
    label_field: str = setting(
        "", "The column or tar member that holds the label. Unset: detected.", only=IMAGE, keyed=True
    )
    max_unreadable: float = setting(
        0,
        "Unreadable images that may be skipped: a share of all if under 1, else a number.",
        only=IMAGE,
        free=True,
        ge=0,
        keyed=True,
    )
    pixel_range: tuple[float, float] | None = setting(
        None,
        "The values that become black and white in images of more than 8 bits, as in `[0,4095]`. "
        "Unset: the range of 8, 10, 12, 14 or 16 bits, whichever first holds all images.",
        only=IMAGE,
        free=True,
        keyed=True,
    )
    max_side: int | None = setting(
        None,
        "Shrink larger images while sharding, so that their longer side is this. They then load faster.",
        only=IMAGE,
        ge=4,
        le=65500,  # the most that a JPEG can hold
        keyed=True,
    )
    shard_size: Size = setting(10**9, "The size at which a new shard begins.", ge=1024, keyed=True)
    eval_fraction: float = setting(
        0.1, "The share held out when the source has no evaluation split.", gt=0, lt=1, keyed=True
    )
    max_samples: int | None = setting(
        None, "Train on at most this many samples, chosen by their hash.", old="--max_samples", ge=1, keyed=True
    )
    max_eval_samples: int | None = setting(None, "Evaluate, and test, on at most this many samples.", ge=1, keyed=True)
    seed: int = setting(0, "Seeds the shuffle in the shards, the held-out split and subsets.", ge=0, keyed=True)
    image_size: int | None = setting(
        None, "The side of the model's input. Unset: a small image's own size, else 224.", only=IMAGE, ge=4
    )
    crop_mode: Literal["auto", "center", "squash"] = setting(
        "auto",
        "How an image becomes square: by cropping to its `center`, or by scaling all of it (`squash`). "
        "`auto` is `squash` for small images, else `center`.",
        only=IMAGE,
    )
    augment: Literal["auto", "none", "flip", "crop", "crop-flip", "trivial"] = setting(
        "auto",
        "`crop` pads and crops small images, and takes a random resized crop of large ones. "
        "`auto` is `crop-flip`, but `none` for small grey images. `trivial` adds TrivialAugment to `auto`.",
        only=IMAGE,
    )
    decoder: Literal["cpu", "gpu"] = setting(
        "cpu", "Where training decodes JPEGs. `gpu` is nvJPEG, for nodes with few cores.", only=IMAGE, free=True
    )
    text_field: str = setting("", "The field that holds plain text. Unset: detected.", only=TEXT, keyed=True)
    prompt_field: str = setting("", "The field that holds the prompt. Unset: detected.", only=TEXT, keyed=True)
    response_field: str = setting("", "The field that holds the response. Unset: detected.", only=TEXT, keyed=True)
    chat_template: str = setting(
        "", "A Jinja chat template, or its file. Unset: the tokenizer's own.", only=TEXT, free=True, keyed=True
    )
    chat_template_kwargs: dict[str, JsonValue] = setting(
        {}, "Arguments for the chat template, such as `enable_thinking`. A row's own come first.", only=TEXT, keyed=True
    )
    special_tokens: Literal["auto", "text", "tokens"] = setting(
        "auto",
        "What text that spells a special token, such as `</s>`, becomes. With `auto`, those that start or end a turn "
        "stay text, unless the row is already in the model's chat format.",
        only=TEXT,
        keyed=True,
    )
    sample_by: Literal["auto", "line", "paragraph", "document"] = setting(
        "auto",
        "What makes one row of a plain text file. `auto` is `document` for many files that each fit a sample, "
        "else `paragraph`, or `line` where there is no blank line.",
        only=TEXT,
        keyed=True,
    )
    max_seq_length: int = setting(
        1024, "Tokens in one training sample.", only=TEXT, old="MAX_SEQ_LENGTH", ge=8, keyed=True
    )
    packing: bool = setting(True, "Fill each training sample with several rows.", only=TEXT, keyed=True)

    @property
    def sources(self) -> list[str]:
        """Those to train on."""
        return [self.source] if self.source else [part.source for part in self.mix]

    @model_validator(mode="after")
    def _a_mix_stands_alone(self) -> Self:
        if not self.mix:
            return self
        for name in filter(lambda name: getattr(self, name), ("source", "eval_source", "sha256", "mirrors")):
            raise ValueError(f"mix replaces data.{name}, as each of its sources is fetched and evaluated; remove one")
        if len(self.mix) < 2 or "synthetic" in self.sources:
            raise ValueError("mix takes two or more real sources; for one, set data.source")
        if len(set(self.sources)) < len(self.mix):
            raise ValueError("mix names a source twice; add up its weights")
        return self

    @field_validator("pixel_range")
    @classmethod
    def _rises(cls, values: tuple[float, float] | None) -> tuple[float, float] | None:
        if values and values[0] >= values[1]:
            raise ValueError("should be the value for black and then a higher one for white, as in [0,4095]")
        return values

    @field_validator("encoding")
    @classmethod
    def _names_a_codec(cls, encoding: str) -> str:
        try:
            # Unlike `codecs.lookup`, this also refuses codecs that are not for files of text, such as hex and idna.
            b"\xff".decode(encoding or "utf-8", "ignore")
        except (LookupError, ValueError):
            raise ValueError("should be one of Python's text encodings, such as cp1252, latin-1 or shift_jis") from None
        return encoding
