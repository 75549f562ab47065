"""Finding a pretrained model's files: on disk if they are there, else by one download from Hugging Face."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from raincap.errors import ModelError, RaincapError

_SMALL_FILES = ["config.json", "*_config.json", "token*.json", "chat_template.*"]
_TOKENIZER_FILES = ["vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZERS = [("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt")]  # Any one of these will do.
_WEIGHTS = "safetensors weights"
_INDEX = "model.safetensors.index.json"
# PyTorch raises plain RuntimeError and TypeError for these, so only their words tell them from a damaged file.
_NO_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_DEVICE = re.compile(r"(^|\s)(CUDA|CUBLAS_\w+|cuDNN|HIP|MPS)\b")
_log = logging.getLogger(__name__)


def fetch(
    name: str,
    revision: str = "main",
    needs: Sequence[str] = (),
    *,
    weights: bool = True,
    tokenizer: bool = False,
    exact: bool = False,
) -> Path:
    """The folder of the model `name`, which may itself be a folder. Only JSON, text and safetensors are fetched.

    With `weights` off the download is small. `tokenizer` takes one in any of its forms. With `exact`, the main
    branch may not stand in for `revision`.
    """
    if Path(name).is_dir():
        if weights and (shards := _lacking_shards(Path(name))):
            raise ModelError(f"{name} has no {' and no '.join(shards)}. Copy it again.")
        return Path(name)
    if Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1:  # No name on the hub is like these.
        raise ModelError(f"{name}: no such folder. If it was moved, give its new path in raincap.json or the recipe.")
    pinned = _cache_folder(name) / "snapshots" / revision  # Asking the hub's library would add a second to each start.
    if re.fullmatch("[0-9a-f]{40}", revision) and not _lacking(pinned, needs, weights, tokenizer):
        return pinned
    constants.HF_HUB_DISABLE_TELEMETRY = True
    patterns = _SMALL_FILES + _TOKENIZER_FILES * tokenizer + ["model*.safetensors*"] * weights
    revisions = [revision] if exact or revision == "main" else [revision, "main"]  # A mirror may hold only main.
    failure: Exception | None = None
    for candidate, offline in product(revisions, (True, False)):
        if weights and not offline and candidate == revision:
            _log.warning("downloading %s from Hugging Face; this happens once", name)
        try:
            folder = Path(
                huggingface_hub.snapshot_download(
                    name, revision=candidate, allow_patterns=patterns, local_files_only=offline
                )
            )
        except Exception as error:  # The hub raises its HTTP client's errors as well as its own.
            failure = error
            continue
        if not _lacking(folder, needs, weights, tokenizer):  # An interrupted download lacks some files.
            if candidate != revision and revision != folder.name:
                _log.warning("%s: using revision %s, but the model was trained on %s", name, folder.name, revision)
            return folder
        if not offline:
            require_files(folder, name, needs, weights=weights, tokenizer=tokenizer)
    cause = str(failure).strip().partition("\n")[0]
    raise ModelError(
        f"Cannot download {name} from Hugging Face ({cause.rstrip('.')}). Check the name and your network, unset "
        f"HF_HUB_OFFLINE, and try again. With no network, copy {_cache_folder(name)} from a machine that has it, "
        "with `cp -RL` or `rsync -rL`: its files are links, which may lead out of it."
    ) from failure


def require_files(
    folder: Path, name: str, needs: Sequence[str] = (), *, weights: bool = True, tokenizer: bool = False
) -> None:
    if lacking := _lacking(folder, needs, weights, tokenizer):
        advice = (
            " Pickled weights (.bin) are never read, as they can run code. Use a revision that has model.safetensors,"
            " or a folder that transformers' save_pretrained wrote."
        )
        raise ModelError(f"{name} has no {' and no '.join(lacking)}.{advice if _WEIGHTS in lacking else ''}")


@contextmanager
def checking(name: str) -> Iterator[None]:
    """Say what to do if the model's files are damaged, or if the fault is the machine's."""
    try:
        yield
    except RaincapError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, MemoryError) or _NO_MEMORY.search(cause):
            advice = "Pass --device cpu, or free the GPU's." if _DEVICE.search(cause) else "Close other programs."
            raise RaincapError(f"There is not enough memory to load {name}. {advice}") from error
        if isinstance(error, RuntimeError | TypeError) and _DEVICE.search(cause):
            raise RaincapError(f"The GPU failed to load {name} ({cause.rstrip('.')}). Pass --device cpu.") from error
        remedy = "Copy it again." if Path(name).is_dir() else f"Delete {_cache_folder(name)} to download it again."
        raise ModelError(f"Cannot read {name}: {cause} {remedy}") from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Load with transformers quietly, and say what to do if the files are damaged."""
    with quietly(), checking(name):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' warnings and progress bars."""
    from transformers.utils import logging as transformers_logging

    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def require_type(folder: Path, name: str, wanted: str, *others: str) -> None:
    found = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if found not in (wanted, *others):
        raise ModelError(f"{name} is a model of type '{found}', and this backbone needs one of type '{wanted}'.")


def _lacking(folder: Path, needs: Sequence[str], weights: bool, tokenizer: bool) -> list[str]:
    lacking = [pattern for pattern in ("config.json", *needs) if not _has(folder, pattern)]
    if weights and not _has(folder, "model*.safetensors"):
        lacking.append(_WEIGHTS)
    elif weights and not _has(folder, _INDEX) and not _has(folder, "model.safetensors"):
        lacking += [_INDEX] * _has(folder, "model*-of-*.safetensors")
    elif weights:
        lacking += _lacking_shards(folder)
    if tokenizer and not any(all((folder / file).exists() for file in files) for files in _TOKENIZERS):
        lacking.append("tokenizer (tokenizer.json, vocab.txt, or vocab.json with merges.txt)")
    return lacking


def _lacking_shards(folder: Path) -> list[str]:
    if _has(folder, "model.safetensors") or not _has(folder, _INDEX):
        return []
    try:
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        return sorted(shard for shard in shards if not (folder / shard).is_file())
    except (ValueError, KeyError, TypeError, AttributeError):
        return [f"readable {_INDEX}"]


def _has(folder: Path, pattern: str) -> bool:
    """A link that leads nowhere does not count."""
    return any(file.is_file() for file in folder.glob(pattern))


def _cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
