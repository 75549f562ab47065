"""The two METEORs: NLTK's, which is the paper's, and the COCO scorer's, which runs far lower."""

import io
import os
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from raincap.errors import RaincapError, import_extra

Tokens = Sequence[str]

_SYSTEM_WORDNET = Path("/usr/share/wordnet")
_LEXICOGRAPHER_FILES = 45


@dataclass(frozen=True)
class Meteor:
    value: float
    per_image: np.ndarray | None  # None where the value is not their mean.
    variant: str


def nltk_meteor(candidates: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> Meteor:
    """The mean of NLTK's sentence METEOR, with Porter stems and WordNet synonyms."""
    nltk = import_extra("nltk", "meteor", "NLTK's METEOR")
    from nltk.translate.meteor_score import meteor_score

    wordnet = _wordnet(os.environ.get("WNSEARCHDIR"))
    # NLTK would stem and look up every word again for each pair of sentences.
    stemmer = SimpleNamespace(stem=cache(nltk.PorterStemmer().stem))
    synonyms = SimpleNamespace(synsets=cache(wordnet.synsets))
    per_image = np.array(
        [
            meteor_score(group, candidate, stemmer=stemmer, wordnet=synonyms)
            for candidate, group in zip(candidates, references, strict=True)
        ]
    )
    return Meteor(float(per_image.mean()), per_image, f"nltk-{nltk.__version__}+wordnet-{wordnet.get_version()}")


@cache
def _wordnet(chosen: str | None) -> Any:
    """The WordNet in WNSEARCHDIR (WordNet's own setting), else NLTK's copy, else the system's."""
    from nltk.corpus import wordnet

    if chosen:
        if not (Path(chosen) / "data.noun").is_file():
            raise RaincapError(f"WNSEARCHDIR is {chosen}, which holds no WordNet (data.noun is missing).")
        return _open_wordnet(Path(chosen))
    try:
        wordnet.get_version()
    except LookupError:
        if (_SYSTEM_WORDNET / "data.noun").is_file():
            return _open_wordnet(_SYSTEM_WORDNET)
        raise RaincapError(
            "NLTK's METEOR needs WordNet. Run 'python -m nltk.downloader wordnet omw-1.4', "
            "or 'apt install wordnet-base', or set WNSEARCHDIR to a WordNet 3.0 folder."
        ) from None
    return wordnet


def _open_wordnet(folder: Path) -> Any:
    import nltk.data
    from nltk.corpus.reader.wordnet import WordNetCorpusReader

    class SynonymReader(WordNetCorpusReader):
        """Does without two files that Debian leaves out, neither of which bears on synonyms."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{n} file{n} 0\n" for n in range(_LEXICOGRAPHER_FILES)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            """Needs index.sense, and serves only other languages."""

    root = str(folder.resolve())
    nltk.data.path.append(root)  # NLTK reads corpora only from folders on this list.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        return SynonymReader(root, None)


def coco_meteor(candidates: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> Meteor:
    """METEOR 1.5, from the Java program inside pycocoevalcap, with the COCO scorer's settings."""
    wrapper = import_extra("pycocoevalcap.meteor.meteor", "coco", "The COCO METEOR")
    java = shutil.which("java")
    if java is None:
        raise RaincapError("The COCO METEOR needs Java. Install a Java runtime and put 'java' on PATH.")
    jar = Path(str(wrapper.__file__)).with_name("meteor-1.5.jar")
    command = [java, "-Xmx2G", "-XX:+UseSerialGC", "-Dfile.encoding=UTF-8", "-jar", str(jar)]
    command += ["-", "-", "-stdio", "-l", "en", "-norm"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8") as process:

        def ask(fields: Sequence[str], answers: int = 1) -> list[str]:
            assert process.stdin and process.stdout
            print(" ||| ".join(fields), file=process.stdin, flush=True)
            return [process.stdout.readline().strip() for _ in range(answers)]

        try:
            statistics = [
                ask(["SCORE", *(" ".join(tokens).replace("|||", "") for tokens in (*group, candidate))])[0]
                for candidate, group in zip(candidates, references, strict=True)
            ]
            value = float(ask(["EVAL", *statistics], len(statistics) + 1)[-1])  # Each image, then the set.
        except (OSError, ValueError) as error:
            with suppress(OSError):  # Closing flushes into a pipe that nobody reads.
                process.communicate()
            raise RaincapError("The COCO METEOR's Java program stopped early. It needs 2 GB of memory.") from error
        finally:
            process.kill()
    return Meteor(value, None, "coco-1.5")
