"""Finding a pretrained model's files: on disk if they are there, else by one download from Hugging Face."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from raincap.errors import ModelError, RaincapError

_PATTERNS = ["config.json", "*_config.json", "token*.json", "chat_template.*", "model*.safetensors*"]
_log = logging.getLogger(__name__)


def fetch(name: str, revision: str = "main", needs: Sequence[str] = ()) -> Path:
    """The folder of the model `name`, which may itself be a folder. Only JSON and safetensors are fetched."""
    if Path(name).is_dir():
        return Path(name)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    revisions = list(dict.fromkeys([revision, "main"]))  # A mirror may hold only the main branch.
    failure: Exception | None = None
    for offline in (True, False):
        if not offline:
            _log.warning("downloading %s from Hugging Face; this happens once", name)
        for candidate in revisions:
            try:
                folder = Path(
                    snapshot_download(name, revision=candidate, allow_patterns=_PATTERNS, local_files_only=offline)
                )
            except Exception as error:  # The hub raises its HTTP client's errors as well as its own.
                failure = error
                continue
            if _is_whole(folder, needs):
                if revision not in ("main", folder.name):
                    _log.warning("%s: using revision %s, but the model was trained on %s", name, folder.name, revision)
                return folder
    cause = str(failure).strip().partition("\n")[0] if failure else "it has no safetensors weights"
    raise ModelError(
        f"Cannot download {name} from Hugging Face ({cause.rstrip('.')}). Check the name and your network, unset "
        f"HF_HUB_OFFLINE, and try again. With no network, copy {_cache_folder(name)} from a machine that has it."
    ) from failure


@contextmanager
def checking(name: str) -> Iterator[None]:
    """Say what to do if the model's files are damaged."""
    try:
        yield
    except RaincapError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = str(error).strip().partition("\n")[0]
        remedy = "Copy it again." if Path(name).is_dir() else f"Delete {_cache_folder(name)} to download it again."
        raise ModelError(f"Cannot read {name}: {cause} {remedy}") from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Load with transformers quietly, and say what to do if the files are damaged."""
    from transformers.utils import logging as transformers_logging

    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        with checking(name):
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def require_type(folder: Path, name: str, wanted: str, *others: str) -> None:
    found = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if found not in (wanted, *others):
        raise ModelError(f"{name} is a model of type '{found}', and this backbone needs one of type '{wanted}'.")


def _is_whole(folder: Path, needs: Sequence[str]) -> bool:
    """An interrupted download leaves a folder that lacks some files."""
    return all(any(folder.glob(pattern)) for pattern in ("config.json", "model*.safetensors", *needs))


def _cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
