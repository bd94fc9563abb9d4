import contextlib
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.command import ROOT
from trainlane import client
from trainlane.errors import InputError
from trainlane.settings import Settings, dump, load, reference, shipped_recipes
from trainlane.settings.text import Plain, parse_override, split_overrides


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_survive_being_stored(name):
    settings = load(name)
    assert load(dump(settings)) == load(dump(settings, brief=True)) == settings


def test_later_layers_win():
    form = {"train.epochs": 7, "train.batch_size": 9}
    train = load("quickstart", ["train.epochs=8"], form).train
    assert (train.epochs, train.batch_size, train.learning_rate, train.seed) == (8, 9, 0.01, 0)


def test_what_an_override_drops_from_ones_own_recipe_is_said(tmp_path, capsys):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "model.name: resnet8\ndata: {source: a, label_field: y, image_field: x, class_map: m, format: auto}"
    )
    manifest = client.render(recipe, ["data.source=b", "data.image_field=x"])
    said = capsys.readouterr()
    assert "drops the recipe's data.class_map, data.label_field;" in said.err and not said.out
    assert "drops" not in manifest
    load("quickstart", ["data.source=b"])
    assert capsys.readouterr() == ("", "")


def test_a_checksum_belongs_to_its_source():
    assert load("mnist", ["train.epochs=1"]).data.sha256
    changed = load("mnist", ["data.source=elsewhere"]).data
    assert (changed.sha256, changed.mirrors) == ("", [])
    assert load("mnist", ["data.sha256=" + "AB" * 32, "data.source=x"]).data.sha256 == "ab" * 32


def test_values_take_the_type_of_their_field():
    recipe = """
        data: {source: 007, shard_size: 10Gi, classes: [no, 010, 1.50]}
        model: {name: resnet8}
        train: {learning_rate: 2e-5, compile: off, channels_last: no}
        cluster.env: {A: off, B: 1}
    """
    settings = load(recipe, ["cluster.env.C.d=1e3", "train.workers=auto"])
    assert (settings.data.source, settings.data.classes) == ("007", ["no", "010", "1.50"])
    assert (settings.data.shard_size, settings.train.learning_rate) == (10 << 30, 2e-5)
    assert not settings.train.compile and not settings.train.channels_last
    assert settings.cluster.env == {"A": "off", "B": "1", "C.d": "1e3"}


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("quickstart", "train.epoch=2", "Did you mean 'train.epochs'"),
        ("quickstart", "nodes=2", "Did you mean 'cluster.nodes'"),
        ("quickstart", "train.epochs=0", "train.epochs is '0', but should be greater than or equal to 1"),
        ("quickstart", "train.learning_rate=nan", "finite"),
        ("quickstart", "train.optimizer=adam", "'adamw' or 'sgd'"),
        ("quickstart", "data.shard_size=big", "such as 500MB"),
        ("quickstart", "data.sha256=abc", "64 hexadecimal"),
        ("quickstart", "epochs", "Write key=value"),
        ("quickstart", "data.text_field=body", "applies to causal-lm"),
        ("quickstart", "lora.rank=8", "applies to causal-lm"),
        ("quickstart", "data.shard_size=1e999", "such as 500MB"),
        ("quickstart", "data.source=caf\udce9", "not UTF-8"),
        ("quickstart", 'data.source="a\\0b"', "holds a NUL"),
        ("lora", "lora.rnak=4", "Did you mean 'lora.rank'"),
        ("{task: causal-lm, model: {name: a, method: full}}", "lora.rank=8", "applies to adapters"),
        ("lora", "train.cpu_offload=true", "applies only where parallelism"),
        ("{task: causal-lm, model: {name: a}, train: {parallelism: fsdp}}", "model.method=qlora", "cannot be sharded"),
        ("train:\n\tepochs: 1", "train.seed=1", "line 2 .* Replace its tabs"),
        ("task:\xa0causal-lm\ndata:\n  seed: 1", "train.seed=1", "Replace its no-break spaces"),
        ("train.epochs: 1\ntrain: {epochs: 2}", "train.seed=1", "gives 'train.epochs' twice"),
        ("quickstrat", "train.epochs=1", "Did you mean 'quickstart'"),
        ("train:\n  epochs: 1\n  epochs: 2", "train.seed=1", "line 3: 'epochs' is given twice"),
        ("train: [\n", "train.seed=1", "not valid YAML"),
        ("a: &a [*a]\n", "train.seed=1", "nests deeper"),
        ("task: !!python/object/apply:os.getpid []\n", "train.seed=1", "tags are not supported"),
    ],
)
def test_bad_settings_name_their_cause(recipe, override, message):
    with pytest.raises(InputError, match=message):
        load(recipe, [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(tmp_path, encoding):
    text = "# café\r\n\r\nmodel.name: a\r\ndata:\r\n  source: café \r\n  shard_size: 1GB\r\nnetwork.rdma: off"
    (tmp_path / "mine.YML").write_bytes(text.encode(encoding))
    settings = load(str(tmp_path / "mine.YML"))
    assert (settings.data.source, settings.data.shard_size, settings.network.rdma) == ("café", 10**9, "off")


def _doubling(levels):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data: {source: café}".encode("cp1252"), "Save it as UTF-8"),
        (b"#" * (1 << 20) + b"\n", "larger than 1 MiB"),
        (b"cluster: " + b"[" * 40 + b"]" * 40, "nests deeper than 32"),
        (_doubling(30).encode(), "over 100,000 values"),
    ],
    ids=["code page", "size", "depth", "aliases"],
)
def test_a_recipe_beyond_the_limits_is_refused(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path / "mine.yaml"))


def test_a_pattern_that_the_shell_expanded_is_refused():
    with pytest.raises(InputError, match="Put quotes around the pattern"):
        load("quickstart", ["data.source=train-000.tar", "data.source=train-001.tar"])


_PIECES = [*"[]{}'\":,\n #=*&|\\\0\x85\udc80é😀1a", ": ", "null", "1e999", "!!set ", "{{", "{a: b}", "\\ud800"]
_VALUES = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)


@given(st.sampled_from([entry.key for entry in Settings().entries()]), _VALUES)
def test_any_override_is_refused_or_survives_being_stored(key, value):
    with contextlib.suppress(InputError):
        settings = load("{model.name: resnet8}", [f"{key}={value}"])
        assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_a_forms_text_is_cut_at_keys():
    text = "a.b=1 c=[x, y=2]\n# a comment\nd='e f=g' h=/my data/x\ni={j: 'k]',\n l: 2}"
    assert list(split_overrides(text)) == ["a.b=1", "c=[x, y=2]", "d='e f=g'", "h=/my data/x", "i={j: 'k]',\n l: 2}"]


def as_typed_in_a_form(item):
    key, value = parse_override(item)
    needs_quotes = isinstance(value, Plain) and re.search(r"[\s\"'\[\]{}]", value)
    return f"{key}={json.dumps(value)}" if needs_quotes else item


@given(st.lists(st.text("ab =[]{}'\"#\n\\é\x85😀", max_size=12), max_size=4))
def test_any_override_survives_the_run_form(values):
    items = [f"key{number}={value}" for number, value in enumerate(values)]
    try:
        expected = [parse_override(item) for item in items]
    except InputError:
        return
    text = "\n".join(map(as_typed_in_a_form, items))
    assert [parse_override(item) for item in split_overrides(text)] == expected


def test_the_reference_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference.page(), "run `make docs`"
