"""Downloads the training photos, checks each against its SHA-256, and saves it at the size that was trained on.

    python scripts/fetch_photos.py DATA

Run it again to fetch what failed. The photos are other people's, mostly for non-commercial research. The model card
names their terms.
"""

import argparse
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from PIL import Image

from raincap.errors import ImageError
from raincap.media.images import load_image
from raincap.system.storage import atomic_path

LIST = Path(__file__).parents[1] / "data" / "photos.jsonl"


def fetch(folder: Path, row: dict) -> str | None:
    """Gives the reason if it fails."""
    name, url = row["file_name"], row["url"]
    if row["format_version"] != 1:
        return f"{name}: its row has format version {row['format_version']}, and this script reads 1"
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        return f"{name}: is outside {folder}"
    if (folder / name).exists():
        return None
    try:
        with urlopen(url, timeout=60) as response:
            content = response.read()
        if row["sha256"] not in (None, hashlib.sha256(content).hexdigest()):
            return f"{name}: {url} has changed, as its SHA-256 is not the listed one"
        photo = load_image(content).resize(row["size"], Image.Resampling.LANCZOS)
        with atomic_path(folder / name) as file:
            photo.save(file, "JPEG", quality=90)
    except (OSError, HTTPException, ImageError) as error:
        return f"{name}: {url}: {error}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", type=Path, default=LIST, help="JSON Lines of file_name, url, sha256 and size")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.list.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    failed = 0
    with ThreadPoolExecutor(4) as pool:
        for reason in filter(None, pool.map(partial(fetch, options.folder), rows)):
            print(reason, file=sys.stderr)
            failed += 1
    print(f"{len(rows) - failed:,} of {len(rows):,} photos are in {options.folder}", file=sys.stderr)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
