"""The hidden record by which `raincap synth` knows its own files and goes on after a kill.

Its first line claims the outputs before any is written. Each later line reports one as made.
"""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from raincap.datasets.rainy_format import Entry, Made, Settings
from raincap.storage import naming, write_atomically

JOURNAL = ".raincap-synth.jsonl"


class Journal(BaseModel):
    settings: Settings
    entries: dict[str, Entry]  # by the rainy image's path in the folder
    finished: bool = False

    def save(self, folder: Path) -> None:
        write_atomically(folder / JOURNAL, json.dumps(self.model_dump()) + "\n")

    def note(self, folder: Path, key: str, made: Made) -> None:
        self.entries[key].made = made
        with naming(folder / JOURNAL), (folder / JOURNAL).open("a", encoding="ascii") as file:
            file.write(json.dumps([key, made.model_dump()]) + "\n")


def read_journal(folder: Path) -> Journal | None:
    """None if it is absent, empty or damaged: then no file in the folder counts as ours."""
    try:
        first, *notes = (folder / JOURNAL).read_bytes().splitlines()
        journal = Journal.model_validate(json.loads(first))
    except (OSError, ValueError):
        return None
    for line in notes:
        with suppress(ValueError, KeyError, TypeError):  # A kill may cut the last line short.
            key, made = json.loads(line)
            journal.entries[key].made = Made.model_validate(made)
    return journal if journal.entries else None
