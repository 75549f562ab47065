"""Finding a pretrained model's files: on disk if they are there, else by one download from Hugging Face."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from raincap.errors import ModelError, RaincapError, is_out_of_memory
from raincap.system.storage import write_atomically

# The SHA-256 of `model.safetensors` at each revision that raincap's own models name. A mirror may hold only the
# main branch, which will do if it has the same weights.
KNOWN_WEIGHTS = {
    ("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"): (
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888"
    ),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"): (
        "74dea5904032e5ae99a2e0eef5179e6ac0f1dedc3ab0c7c2a5d4d387c843203e"
    ),
    ("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "4cde9d208e19519c36917aa170fffc7e381aa0ad"): (
        "b9bfd456c9472c0acd5719d6e514c4b859891af205ee1a736552fd3497b8b0c3"
    ),
    ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"): (
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    ),
    ("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"): (
        "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
    ),
}
_PATIENCE = 5  # seconds for the hub's first answer
_SMALL_FILES = ["config.json", "*_config.json", "token*.json", "chat_template.*"]
_TOKENIZER_FILES = ["vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZERS = [("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt")]  # Any one of these will do.
_WEIGHTS = "safetensors weights"
_INDEX = "model.safetensors.index.json"
# PyTorch raises plain RuntimeError and TypeError for a GPU, so only their words tell them from a damaged file.
_DEVICE = re.compile(r"(^|\s)(CUDA|CUBLAS_\w+|cuDNN|HIP|MPS)\b")
_log = logging.getLogger(__name__)


def fetch(
    name: str,
    revision: str = "main",
    needs: Sequence[str] = (),
    *,
    weights: bool = True,
    tokenizer: bool = False,
) -> Path:
    """The folder of the model `name`, which may itself be a folder. Only JSON, text and safetensors are fetched.

    With `weights` off the download is small. `tokenizer` takes one in any of its forms.
    """
    if Path(name).is_dir():
        if weights and (shards := _lacking_shards(Path(name))):
            raise ModelError(f"{name} has no {' and no '.join(shards)}. Copy it again.")
        return Path(name)
    if Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1:  # No name on the hub is like these.
        raise ModelError(f"{name}: no such folder. If it was moved, give its new path in raincap.json or the recipe.")
    known = KNOWN_WEIGHTS.get((name, revision)) if weights else None
    for folder in _cached(name, revision, any_revision=bool(known)):
        whole = not _lacking(folder, needs, weights, tokenizer)  # An interrupted download lacks some files.
        if whole and (not known or folder.name == revision or _has_weights(folder, known)):
            break
    else:
        patterns = _SMALL_FILES + _TOKENIZER_FILES * tokenizer + ["model*.safetensors*"] * weights
        folder = _download(name, [revision, "main"] if known else [revision], patterns, announce=weights)
        require_files(folder, name, needs, weights=weights, tokenizer=tokenizer)
    if weights:
        _verify(folder, name, revision, known)
    return folder


def commit_of_main(name: str, *, tokenizer: bool) -> str:
    """The commit that "main" stands for on this machine. A folder has none, and stays "main"."""
    return "main" if Path(name).is_dir() else fetch(name, tokenizer=tokenizer).name


def _cached(name: str, revision: str, *, any_revision: bool) -> list[Path]:
    """Read from the cache's layout, as asking the hub's library would add a second to each start."""
    branch, snapshots = _cache_folder(name) / "refs" / revision, _cache_folder(name) / "snapshots"
    commit = branch.read_text().strip() if branch.is_file() else revision
    return [snapshots / commit, *(sorted(snapshots.glob("*")) if any_revision else ())]


def _download(name: str, revisions: Sequence[str], patterns: list[str], *, announce: bool) -> Path:
    """The first of the revisions that can be had."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        _knock()
        if announce:
            _log.warning("downloading %s from Hugging Face; this happens once", name)
        for revision in revisions[:-1]:
            with suppress(Exception):
                return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        return Path(huggingface_hub.snapshot_download(name, revision=revisions[-1], allow_patterns=patterns))
    except Exception as error:  # The hub raises its HTTP client's errors as well as its own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Cannot download {name} at revision {revisions[0]} from Hugging Face ({cause}). Check the name and your "
            f"network, unset HF_HUB_OFFLINE, and try again. With no network, copy {_cache_folder(name)} from a machine "
            "that has it, with `cp -RL` or `rsync -rL`: its files are links, which may lead out of it."
        ) from error


def _knock() -> None:
    """Raise if the hub gives no answer at all. Its library would go on trying for half a minute."""
    huggingface_hub.get_session().head(constants.ENDPOINT, timeout=_PATIENCE, follow_redirects=False)


def _verify(folder: Path, name: str, revision: str, known: str | None) -> None:
    """Refuse weights that are not those asked for. The cache names a large file by its SHA-256."""
    if known and folder.name != revision and not _has_weights(folder, known):
        raise ModelError(
            f"Revision {revision} of {name} cannot be downloaded, and the main branch has other weights. "
            f"Copy {_cache_folder(name)} from a machine that has that revision, with `cp -RL`."
        )
    for file in folder.glob("model*.safetensors"):
        wanted = known or file.resolve().name
        if re.fullmatch("[0-9a-f]{64}", wanted) and _sha256(file) != wanted:
            raise ModelError(f"The weights of {name} are damaged. Delete {_cache_folder(name)} to download them again.")


def _has_weights(folder: Path, sha256: str) -> bool:
    return _has(folder, "model.safetensors") and _sha256(folder / "model.safetensors") == sha256


def _sha256(path: Path) -> str:
    """It takes a second or so, and so is noted until the file changes."""
    status = path.stat()
    version = ascii((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    note = Path(constants.HF_ASSETS_CACHE, "raincap", "hashes-v1", hashlib.sha256(version.encode()).hexdigest()[:32])
    with suppress(OSError):
        if len(noted := note.read_bytes()) == 32:
            return noted.hex()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError):
        write_atomically(note, digest)
    return digest.hex()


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
        if is_out_of_memory(error):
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
