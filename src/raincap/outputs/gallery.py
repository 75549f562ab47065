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
        doubt, question = doubt_about(caption), self.options.prompt
        alt = f"Uncertain: {caption.text}" if doubt and not caption.blank else caption.text
        words = f"<p><strong>{_text(question)}</strong></p>" if question else ""
        words += f"<p>{_text(caption.text)}</p>"
        if doubt:
            words += f'<p class="doubt">{_text(doubt.capitalize())}.</p>'
        if caption.guess:
            words += f"<details><summary>A guess that may be wrong</summary>{_text(caption.guess)}</details>"
        tags = {tag: chance for tag, chance in caption.tags.items() if chance >= THRESHOLD or tag == caption.weather}
        shares = {"yes": caption.probability, **tags}
        shares |= {"visibility": caption.visibility, "confidence": caption.confidence}
        facts = [path, *(f"{name} {share:.0%}" for name, share in shares.items() if share is not None)]
        picture = _picture(path, f"{question} {alt}" if question else alt, caption)
        return (
            f"<li><figure>{picture}<figcaption>{words}<small>{' · '.join(map(_text, facts))}</small>"
            "</figcaption></figure></li>\n"
        )

    def error(self, path: Path, error: Exception) -> str:
        return f'<li><p class="doubt">Not captioned. {_text(error)}</p></li>\n'


def _text(value: object) -> str:
    return escape(one_line(value))


def _picture(path: Path, alt: str, caption: Caption) -> str:
    """Upright, and without the photo's metadata, such as where it was taken."""
    photo, encoded = load_image(path, at_least=_SIDE), io.BytesIO()
    photo.thumbnail((_SIDE, _SIDE))
    photo.save(encoded, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    image = f'<img src="{source}" alt="{_text(alt)}" loading="lazy">'
    if not caption.objects:
        return image
    # Styled in place, for a page that is resumed keeps the head that it has.
    return f'<div style="position: relative; line-height: 0">{image}{_boxes(caption, photo.width / photo.height)}</div>'


def _boxes(caption: Caption, shape: float) -> str:
    """The drawing has the photo's shape, and so fits its frame of 400 × 300 as the photo does."""
    width, height = min(400, 300 * shape), min(300, 400 / shape)
    marks = ""
    for each in caption.objects:
        left, top, right, bottom = (share * side for share, side in zip(each["box"], (width, height) * 2, strict=True))
        place = f'x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}"'
        label = f'x="{min(left, width - 7 * len(each["name"])):.1f}" y="{max(top - 4, 12):.1f}"'
        marks += (
            f'<rect {place} fill="none" stroke="#000" stroke-width="3.5"/><rect {place} fill="none" stroke="#fe0"/>'
        )
        marks += f'<text {label} fill="#fe0" stroke="#000" stroke-width="3">{_text(each["name"])}</text>'
    found = _text(", ".join(f"{each['name']} {each['score']:.0%}" for each in caption.objects))
    style = "position: absolute; inset: 0; width: 100%; height: 100%; font-size: 13px; stroke-width: 1.5"
    drawing = f'viewBox="0 0 {width:.1f} {height:.1f}" paint-order="stroke" style="{style}"'
    return f'<svg {drawing} role="img" aria-label="Found: {found}">{marks}</svg>'
