"""Captions as one HTML page that holds its own thumbnails and loads nothing."""

import base64
import io
from html import escape
from pathlib import Path

from raincap.errors import one_line
from raincap.facts import THRESHOLD
from raincap.media.images import load_image
from raincap.model.result import Caption
from raincap.outputs.rows import Writer, doubt_about

_SIDE = 512  # pixels

_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="raincap gallery 1">
<title>Captioned photos</title>
<style>
:root { color-scheme: light dark; font: 1rem/1.45 system-ui, sans-serif; }
main { max-width: 90rem; margin: auto; padding: 0 .5rem 2rem; }
ul { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(18rem, 100%), 1fr)); gap: 1.5rem; padding: 0; }
li { list-style: none; overflow-wrap: anywhere; }
figure { margin: 0; }
img { width: 100%; height: auto; aspect-ratio: 4 / 3; object-fit: contain; background: #8882; }
li p { margin: .3rem 0; }
.doubt { padding: .2rem .5rem; background: #ffe9a8; color: #3d2b00; }
</style>
</head>
<body>
<main>
<h1>Captioned photos</h1>
<p>A model wrote these captions, and they can be wrong.</p>
<ul>
"""


class GalleryWriter(Writer):
    header, ending = _HEAD, "</ul>\n</main>\n</body>\n</html>\n"

    def photo(self, path: Path, caption: Caption) -> str:
        doubt = doubt_about(caption)
        alt = f"Uncertain: {caption.text}" if doubt and not caption.blank else caption.text
        warning = f'<p class="doubt">{_text(doubt.capitalize())}.</p>' if doubt else ""
        tags = {tag: chance for tag, chance in caption.tags.items() if chance >= THRESHOLD or tag == caption.weather}
        shares = {"yes": caption.probability, **tags}
        shares |= {"visibility": caption.visibility, "confidence": caption.confidence}
        facts = [path, *(f"{name} {share:.0%}" for name, share in shares.items() if share is not None)]
        return (
            f'<li><figure><img src="{_thumbnail(path)}" alt="{_text(alt)}" loading="lazy"><figcaption>'
            f"<p>{_text(caption.text)}</p>{warning}<small>{' · '.join(map(_text, facts))}</small>"
            "</figcaption></figure></li>\n"
        )

    def error(self, path: Path, error: Exception) -> str:
        return f'<li><p class="doubt">Not captioned. {_text(error)}</p></li>\n'


def _text(value: object) -> str:
    return escape(one_line(value))


def _thumbnail(path: Path) -> str:
    """Upright, and without the photo's metadata, such as where it was taken."""
    photo, encoded = load_image(path, at_least=_SIDE), io.BytesIO()
    photo.thumbnail((_SIDE, _SIDE))
    photo.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
