"""Before fine-tuning: the base model (a folder, an address, or a name on the hub), and the tokenised dataset."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.shards.format import Manifest
from trainlane.data.sources import Source, fetch, hub, is_remote, local_path, tell
from trainlane.data.sources.local import unwrap
from trainlane.data.text import prepare
from trainlane.data.text.corpus import check_options
from trainlane.data.text.documents import Documents
from trainlane.data.text.model_folder import CONFIG, context_length, needed_files, read_config
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.text import MAX_BYTES
from trainlane.tasks import model_names
from trainlane.tasks.ask import ask
from trainlane.tasks.causal_lm import exchanges
from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of

# With these, every method works on the default targets.
_PLAIN_TYPES = ("gemma2", "gemma3_text", "gpt2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3")


@dataclass(frozen=True)
class TextWriter:
    source: Source
    settings: Settings
    model: Path
    eval_source: Source | None
    evaluation_only: bool
    kind: type[Documents] = Documents

    def key(self) -> str:
        key = prepare.dataset_key(self.source, self.settings, self.model)
        if self.eval_source:
            return key_of(key, "eval_source", *prepare.content_of(self.eval_source))
        return key_of(key, "evaluation only") if self.evaluation_only else key

    def earlier_keys(self) -> list[str]:
        return [prepare.dataset_key(self.source, self.settings, self.model, old) for old in range(1, prepare.REVISION)]

    def write(self, into: Path) -> Manifest:
        given = (self.source, self.settings, self.model, into, self.eval_source)
        return prepare.write(*given, evaluation_only=self.evaluation_only, kind=self.kind)

    def review(self, folder: Path, manifest: Manifest) -> None:
        if self.settings.eval.metrics:
            exchanges.check(folder, manifest, self.settings, self.model)


def dataset(
    source: Source,
    model: Path,
    settings: Settings,
    workspace: Workspace,
    eval_source: Source | None = None,
    *,
    evaluation_only: bool = False,
) -> TextWriter:
    return TextWriter(source, settings, model, eval_source, evaluation_only)


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    check_options(settings.data)
    name = model_names.located(settings.model, workspace, folders)
    template = _template(settings.data.chat_template, folders)
    return settings.replace(model={"name": name}, data={"chat_template": template})


def _template(given: str, folders: Sequence[Path]) -> str:
    """A file's text takes the place of its name, so that the run's settings hold it."""
    if not given or "{{" in given:
        return given
    try:
        with local_path(given, folders).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (InputError, OSError, UnicodeError) as error:
        raise InputError(f"data.chat_template is neither Jinja text nor a readable UTF-8 file: {error}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{given}, which data.chat_template names, is larger than 1 MiB. Is it really a template?")
    if "{{" not in text:
        raise InputError(f"{given}, which data.chat_template names, holds no Jinja template.")
    return text


def check_model(settings: Settings, workspace: Workspace | None) -> Settings:
    """Refuse what would fail later, from the model's configuration alone, and pin a hub model's commit."""
    model = settings.model
    if workspace is None:  # the download follows at once, and makes its own checks
        return settings
    if model.method == "qlora" and not importlib.util.find_spec("bitsandbytes"):
        raise InputError("model.method=qlora needs bitsandbytes. Install it with: pip install 'trainlane[qlora]'")
    if is_remote(model.name):
        return settings  # it is checked once it has been downloaded
    folder = workspace.root / model.name
    if hub.NAME.fullmatch(model.name):
        repository, commit = _pinned(settings, workspace)
        folder, _ = repository.download(commit, CONFIG, lambda: _configuration(repository, commit))
        settings = settings.replace(model={"revision": commit})
    config = _checked_config(settings, folder)
    is_altered = "auto_map" in config or config.get("use_bidirectional_attention")
    is_usual = config.get("model_type") in _PLAIN_TYPES and not is_altered
    if (settings.lora.target_modules or not is_usual) and not model.trust_remote_code:  # asking takes seconds
        given = (settings.lora.target_modules, model.method, settings.train.gradient_checkpointing)
        console.warn(*ask(f"{__package__}.models:check", str(folder), *given))
    return settings


def _pinned(settings: Settings, workspace: Workspace) -> tuple[hub.Repository, str]:
    repository = hub.Repository("model", settings.model.name, workspace)
    return repository, repository.commit(settings.model.revision)


def _configuration(repository: hub.Repository, commit: str) -> list[Any]:
    files = repository.files(commit)
    needed_files(repository.name, [file.path for file in files], with_code=False)
    return [file for file in files if file.path == CONFIG]


def _checked_config(settings: Settings, folder: Path) -> dict[str, Any]:
    name, length = settings.model.name, settings.data.max_seq_length
    if folder.is_file():
        raise InputError(f"model.name: {folder} is a file. Name the folder that holds the model and its {CONFIG}.")
    config = read_config(folder)
    if (limit := context_length(config)) and length > limit:
        raise InputError(f"data.max_seq_length is {length}, but the context of {name} is {limit} tokens. Lower it.")
    quantised = config.get("quantization_config")
    if quantised and not (quantised.get("load_in_4bit") and settings.model.method == "qlora"):
        raise InputError(f"{name} is already quantised. Name the original, which model.method=qlora can quantise.")
    return config


def download_model(settings: Settings, workspace: Workspace) -> Source:
    name, with_code = settings.model.name, settings.model.trust_remote_code
    if hub.NAME.fullmatch(name):
        repository, commit = _pinned(settings, workspace)

        def choose() -> list[Any]:
            files = {file.path: file for file in repository.files(commit)}
            return [files[path] for path in needed_files(name, list(files), with_code=with_code)]

        folder, transferred = repository.download(commit, "model and code" if with_code else "model", choose)
        console.note(f"{'downloaded' if transferred else 'already have'} {name} at commit {commit[:12]}")
        source = Source(folder, commit, transferred)
    else:
        source = fetch(name, workspace)
        tell(name, source)
    folder = unwrap(source.path)
    _checked_config(settings, folder)
    needed_files(name, [path.name for path in folder.iterdir()], with_code=with_code)
    return Source(folder, source.digest, source.transferred)
