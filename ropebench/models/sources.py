"""From what `--model` names to files on disk: a folder, a GGUF file, a PEFT adapter, or any of them on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError, require
from ropebench.files import read_json
from ropebench.models import configs, gguf_files
from ropebench.models.configs import CONFIG, GGUF

PURPOSE = "Downloading a model"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model", "spiece.model"]
# Files that say nothing of the model, and that repositories keep in folders of their own.
NESTED_FILES = ["*/*.json", "*/*.txt", "*/*.model"]


@dataclass(frozen=True)
class Source:
    name: str
    """In results."""
    location: str
    """Opens it from any folder: `bundled`, an absolute path, or a name on the Hub."""
    folder: Path
    """Holds the weights; for an adapter, those of its base."""
    config: dict[str, Any]
    """As it is written."""
    revision: str | None = None
    commit: str | None = None
    gguf: Path | None = None
    adapter: Path | None = None
    base_model: str | None = None
    """The location of an adapter's base."""

    @property
    def format(self) -> str:
        return "peft" if self.adapter else "gguf" if self.gguf else "safetensors"

    @property
    def tokenizer_folder(self) -> Path | None:
        """An adapter's own tokenizer comes before its base's."""
        folders = (folder for folder in (self.adapter, self.folder) if folder)
        return self.folder if self.gguf else next((f for f in folders if _has_any(f, TOKENIZER_FILES)), None)

    def weights(self) -> list[Path]:
        if self.gguf:
            return [self.gguf]
        files = {*self.folder.glob("model*.safetensors"), *(self.folder / name for name in _named(self))}
        return sorted(path for path in files if path.exists())

    def deciding_files(self) -> list[Path]:
        """All that decides the logits. The tokenizer does not: results are keyed by their tokens."""
        adapter = [self.adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)] if self.adapter else []
        folders = {self.adapter, None if self.gguf else self.folder}
        return [*self.weights(), *adapter, *(f / CONFIG for f in folders if f and (f / CONFIG).is_file())]


def name_of(source: str | Path) -> str:
    path = configs.local_path(source)
    return path.resolve().name if path and path.is_dir() else path.name if path else str(source)


def locate(source: str | Path, *, weights: bool) -> Source:
    """Find a model, and download what is missing: its config and tokenizer, and its weights only if asked."""
    path, revision, commit = configs.local_path(source), None, None
    location = str(source) if path is None or source == configs.BUNDLED_NAME else str(path.absolute())
    if path is None:
        path, revision, commit = _download(str(source))
    found = Source(name_of(source), location, path, {}, revision, commit)
    if path.is_file():
        if path.suffix.lower() != GGUF:
            raise UsageError(f"{source} is a file, and not a GGUF. Give the checkpoint's folder.")
        return replace(found, folder=path.parent, gguf=path, config=gguf_files.read_config(path))
    if (path / ADAPTER_CONFIG).is_file():
        return _with_base(found, weights)
    return _with_config(found, weights)


def _with_config(found: Source, weights: bool) -> Source:
    if found.commit and not (found.folder / CONFIG).is_file():
        raise UsageError(f"{found.location} has no {CONFIG}. To use one of its GGUF files, write OWNER/NAME/FILE.gguf.")
    found = replace(found, config=configs.read_config(found.folder))
    if weights and found.commit:
        _download_weights(found, _named(found))
    return found


def _with_base(found: Source, weights: bool) -> Source:
    """As in Transformers, an adapter that lies beside a whole model belongs on that model."""
    folder, settings = found.folder, read_json(found.folder / ADAPTER_CONFIG)
    if weights and found.commit:
        _download_weights(found, [ADAPTER_WEIGHTS])
    if weights and not (folder / ADAPTER_WEIGHTS).is_file():
        raise no_safetensors(found.location, ADAPTER_WEIGHTS)
    if (folder / CONFIG).is_file() and _has_any(folder, (WEIGHTS, INDEX)):
        return replace(_with_config(found, weights), adapter=folder, base_model=found.location)
    named, advice = settings.get("base_model_name_or_path"), f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not named or not isinstance(named, str):
        raise UsageError(f"{found.location} is an adapter that does not name its base model. {advice}")
    # A relative path was relative to wherever the adapter was trained.
    nearby = next((start / named for start in (Path(), folder, folder.parent) if (start / named).exists()), None)
    base_source = nearby or (f"{named}@{settings['revision']}" if settings.get("revision") else named)
    try:
        if (local := configs.local_path(base_source)) and (local / ADAPTER_CONFIG).exists():
            raise UsageError("It is an adapter itself.")
        base = locate(base_source, weights=weights)
    except UsageError as error:
        raise UsageError(f"{found.location} is an adapter for {named}, which cannot be opened. {error}") from error
    # An adapter that was trained under another RoPE carries that config with it.
    config = configs.read_config(folder) if (folder / CONFIG).is_file() else base.config
    return replace(found, folder=base.folder, config=config, gguf=base.gguf, adapter=folder, base_model=base.location)


def no_safetensors(source: str, file: str = WEIGHTS) -> UsageError:
    return UsageError(f"{source} has no {file}. Pickled weights are never loaded; convert them first.")


def _has_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)


def _named(found: Source) -> list[str]:
    """The weight files that Transformers would read."""
    first = str(found.config.get("transformers_weights") or "")
    first = first or (INDEX if (found.folder / INDEX).is_file() and not (found.folder / WEIGHTS).is_file() else WEIGHTS)
    shards = read_json(found.folder / first).get("weight_map") if first.endswith(".json") else {"": first}
    if not isinstance(shards, dict) or not all(str(name).endswith(".safetensors") for name in shards.values()):
        raise no_safetensors(found.location)
    return sorted(set(shards.values()))


def _download(source: str) -> tuple[Path, str | None, str]:
    """A repository's small files, or one GGUF file; with the revision as it was named, and its commit."""
    name, _, revision = source.partition("@")
    with _fetching(source) as hub:
        if name.lower().endswith(GGUF):
            owner, repository, file = name.split("/", 2)
            path = Path(hub.hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
            return path, revision or None, path.parents[file.count("/")].name
        patterns = {"allow_patterns": SMALL_FILES, "ignore_patterns": NESTED_FILES}
        with _no_bars():
            try:
                folder = Path(hub.snapshot_download(name, revision=revision or None, **patterns))
            except OSError as error:  # Offline, a cache that Transformers filled may lack files that nothing needs.
                if not hasattr(error, "snapshot_path"):
                    raise
                folder = Path(error.snapshot_path)
    return folder, revision or None, folder.name


def _download_weights(found: Source, names: list[str]) -> None:
    with _fetching(found.location) as hub:
        for name in (name for name in names if not (found.folder / name).exists()):
            try:
                hub.hf_hub_download(found.location.partition("@")[0], name, revision=found.commit)
            except require("huggingface_hub.errors", PURPOSE).RemoteEntryNotFoundError:
                raise no_safetensors(found.location, name) from None


@contextmanager
def _no_bars() -> Iterator[None]:
    utils = require("huggingface_hub.utils", PURPOSE)
    shown = not utils.are_progress_bars_disabled()
    if shown:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()


@contextmanager
def _fetching(source: str) -> Iterator[Any]:
    """Yield the Hub's client, and turn its failures into one message."""
    hub = require("huggingface_hub", PURPOSE)
    errors = require("huggingface_hub.errors", PURPOSE)
    unreachable = (
        "It is not in the cache, and the Hub is out of reach or refused. Check the network and HF_HUB_OFFLINE."
    )
    advice = {
        errors.GatedRepoError: "It is gated: accept its terms on the Hub, and run `hf auth login`.",
        errors.RevisionNotFoundError: "It has no such revision.",
        errors.RepositoryNotFoundError: "Check the name; for a private model, run `hf auth login`.",
        errors.LocalEntryNotFoundError: unreachable,
        errors.OfflineModeIsEnabled: unreachable,
    }
    try:
        yield hub
    except UsageError:
        raise
    except Exception as error:  # Refusals and network failures share no base class.
        said = next(iter(str(error).strip().splitlines()), "").partition(" (Request ID")[0]
        reason = next((text for kind, text in advice.items() if isinstance(error, kind)), said)
        raise UsageError(
            f"{source} is not a local path, and could not be fetched from Hugging Face. {reason}"
        ) from error
