"""`raincap score`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from raincap.research.evaluation.columns import TableFormat

Meteor = Literal["nltk", "both", "coco", "none"]
Text = Literal["caption", "scene"]
TEXT_HELP = "What is scored: the caption as written, or the decoder's own sentence with no word of the weather."


def score(
    results: Annotated[
        Path,
        typer.Argument(metavar="RESULTS", help="Captions to score: JSON Lines, CSV or a COCO results list."),
    ],
    references: Annotated[Path, typer.Option(metavar="FILE", help="A caption file, or a folder that holds one.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Use only this split, such as test.")] = None,
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Other results, to compare by a paired test. Repeat it for several."),
    ] = None,
    meteor: Annotated[
        Meteor, typer.Option(help="nltk is the paper's METEOR; coco is the COCO scorer's and runs Java.")
    ] = "nltk",
    format: Annotated[TableFormat, typer.Option(help="json has the COCO scorer's keys.")] = "text",
    text: Annotated[Text, typer.Option(help=TEXT_HELP)] = "caption",
) -> None:
    """Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D."""
    from raincap.research.evaluation.scoring import as_document, score_files

    files = [results, *(against or [])]
    nltk, coco = meteor in ("nltk", "both"), meteor in ("coco", "both")
    systems = score_files(files, references, split, scenes=text == "scene", meteor=nltk, coco_meteor=coco)
    print(as_document(systems, format), end="")
    if any(system.problems for system in systems):
        raise typer.Exit(1)
