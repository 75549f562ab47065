"""Reading and editing XMP. A property is named as in "dc:description"; with no prefix, it is IPTC's.

Edits are spliced into the bytes. Writing a parsed tree out again would rename prefixes, drop comments or
fold the line breaks in attributes, and a sidecar often holds someone's ratings and raw development.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from raincap.errors import DataError

ALT_TEXT, EXTENDED = "AltTextAccessibility", "ExtDescrAccessibility"
LONGEST_ALT_TEXT = 250  # characters, by the IPTC standard

_DEEPEST = 100  # elements inside one another
_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_IPTC = "Iptc4xmpCore"
_NAMESPACES = {
    _IPTC: "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "raincap": "urn:raincap:xmp/1/",  # The 1 is the version of what raincap records there.
}
_LANGUAGE = "http://www.w3.org/XML/1998/namespace lang"
_NEW = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">\n<rdf:RDF xmlns:rdf="{_RDF}">\n</rdf:RDF>\n</x:xmpmeta>\n'.encode()
_ATTRIBUTE = re.compile(rb"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_START_TAG = re.compile(rb"<(?P<name>[^\s/>]+)(?:%b)*\s*(?P<empty>/?)>" % _ATTRIBUTE.pattern)
_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class _Element:
    name: str  # "namespace local-name"
    attributes: dict[str, str]
    tag: re.Match[bytes]
    end: int = 0
    text: str = ""
    children: "list[_Element]" = field(default_factory=list)

    def find(self, name: str) -> "Iterator[_Element]":
        for child in self.children:
            if child.name == name:
                yield child

    def all_text(self) -> str:
        return self.text + "".join(child.all_text() for child in self.children)


def checked(content: bytes) -> bytes:
    """`content` without its padding. Raises DataError if it is neither XMP nor empty, as all here do."""
    if content := content.rstrip(b"\0 \t\r\n"):
        _parse(content)
    return content


def full_name(name: str) -> str:
    prefix, _, local = name.rpartition(":")
    return f"{_NAMESPACES[prefix or _IPTC]} {local}"


def texts(content: bytes, name: str) -> list[str]:
    """A property's text in each language, or the items of its list. Empty ones are left out."""
    found = []
    for description in _parse(_or_new(content)).children:
        found.append(description.attributes.get(full_name(name), ""))
        for element in description.find(full_name(name)):
            found += [element.text, *(item.all_text() for items in element.children for item in items.children)]
    return [text.strip() for text in found if text.strip()]


def has_alt_text(content: bytes, name: str = ALT_TEXT) -> bool:
    """In any language."""
    return bool(texts(content, name))


def with_alt_text(content: bytes, text: str, *, overwrite: bool) -> bytes:
    """Set the alt text. A longer text than IPTC allows is cut, and stored whole as the extended description."""
    if len(text) > LONGEST_ALT_TEXT and (overwrite or not has_alt_text(content, EXTENDED)):
        content = with_text(content, EXTENDED, text)
    return with_text(content, ALT_TEXT, as_alt_text(text))


def as_alt_text(text: str) -> str:
    text = _NOT_XML.sub(" ", text)
    if len(text) <= LONGEST_ALT_TEXT:
        return text
    sentences = re.match(r".*[.!?](?= )", text[: LONGEST_ALT_TEXT + 1])
    return sentences[0] if sentences else textwrap.wrap(text, LONGEST_ALT_TEXT - 1)[0] + "…"


def with_text(content: bytes, name: str, text: str) -> bytes:
    """Replace the default language's text, and keep its translations."""
    content, text = _or_new(content), _NOT_XML.sub(" ", text)
    if languages := _items(content, name, "Alt"):
        return _set_default(content, languages, text)
    return _with_new(content, name, f"<rdf:Alt>{_item('rdf:li', text)}</rdf:Alt>")


def with_list(content: bytes, name: str, items: Sequence[str]) -> bytes:
    """Set a list's items. Those that it has already stay as they are written."""
    content, items = _or_new(content), list(dict.fromkeys(_NOT_XML.sub(" ", item) for item in items))
    if old := _items(content, name, "Bag", "Seq"):
        tag, had = old.tag["name"].decode()[:-3] + "li", {each.all_text().strip(): each for each in old.children}
        listed = b"".join(
            content[had[item].tag.start() : had[item].end] if item in had else _ascii(f"<{tag}>{escape(item)}</{tag}>")
            for item in items
        )
        return content[: old.children[0].tag.start()] + listed + content[old.children[-1].end :]
    kind = "rdf:Seq" if name == "digiKam:TagsList" else "rdf:Bag"
    return _with_new(content, name, f"<{kind}>{''.join(f'<rdf:li>{escape(item)}</rdf:li>' for item in items)}</{kind}>")


def without(content: bytes, unwanted: Callable[[str], bool], *, nested: bool = True) -> bytes:
    """Take out the properties for whose full name `unwanted` is true."""

    def spans(element: _Element) -> Iterator[tuple[int, int]]:
        written = _ATTRIBUTE.finditer(content, *element.tag.span())
        attributes = [each for each in written if each[1].split(b":")[0] != b"xmlns"]
        yield from (each.span() for name, each in zip(element.attributes, attributes, strict=True) if unwanted(name))
        for child in element.children:
            if unwanted(child.name):
                yield child.tag.start(), child.end
            elif nested:
                yield from spans(child)

    content = _or_new(content)
    cuts = [place for description in _parse(content).children for span in spans(description) for place in span]
    return b"".join(content[start:stop] for start, stop in zip([0, *cuts[1::2]], [*cuts[::2], None], strict=True))


def _or_new(content: bytes) -> bytes:
    return content if content.strip() else _NEW


def _items(content: bytes, name: str, *kinds: str) -> _Element | None:
    """The property's container, if it is of one of these kinds and not empty."""
    elements = (element for description in _parse(content).children for element in description.find(full_name(name)))
    found = (items for element in elements for kind in kinds for items in element.find(f"{_RDF} {kind}"))
    return next((items for items in found if items.children), None)


def _with_new(content: bytes, name: str, value: str) -> bytes:
    """Add the property, in place of one that is empty or not in the standard form."""
    content = without(content, full_name(name).__eq__, nested=False)
    rdf, (prefix, _, local) = _parse(content), name.rpartition(":")
    prefix = prefix or _IPTC
    about = rdf.children[0].attributes.get(f"{_RDF} about", "") if rdf.children else ""
    namespace = _NAMESPACES[prefix]
    added = _ascii(
        f' <rdf:Description xmlns:rdf="{_RDF}" rdf:about={quoteattr(about)}\n  xmlns:{prefix}="{namespace}">\n'
        f"  <{prefix}:{local}>\n   {value}\n  </{prefix}:{local}>\n"
        " </rdf:Description>\n"
    )
    if rdf.tag["empty"]:
        return content[: rdf.tag.start("empty")] + b">\n%b</%b>" % (added, rdf.tag["name"]) + content[rdf.end :]
    closing = content.rindex(b"<", 0, rdf.end)
    return content[:closing] + added + content[closing:]


def _set_default(content: bytes, languages: _Element, text: str) -> bytes:
    items = languages.children
    old = {item.text for item in items if item.attributes.get(_LANGUAGE, "x-default") == "x-default"}
    for item in reversed(items):
        # Editors repeat the default under its own language, where it would hide the new text.
        if item.text in old and item.attributes.get(_LANGUAGE, "en").lower().startswith(("x-default", "en")):
            content = content[: item.tag.start()] + content[item.end :]
    first = items[0].tag.start()
    return content[:first] + _ascii(_item(languages.tag["name"].decode()[:-3] + "li", text)) + content[first:]


def _item(tag: str, text: str) -> str:
    return f'<{tag} xml:lang="x-default">{escape(text)}</{tag}>'


def _ascii(xml: str) -> bytes:
    return xml.encode("ascii", "xmlcharrefreplace")


def _parse(content: bytes) -> _Element:
    """The rdf:RDF element, with the place of each element in `content`."""
    parser = expat.ParserCreate(namespace_separator=" ")
    inside: list[_Element] = []
    roots: list[_Element] = []

    def start(name: str, attributes: dict[str, str]) -> None:
        tag = _START_TAG.match(content, parser.CurrentByteIndex)
        if tag is None or b"\0" in tag[0]:
            raise DataError("is not in UTF-8")
        if len(inside) >= _DEEPEST:
            raise DataError(f"is nested deeper than the limit of {_DEEPEST} elements")
        element = _Element(name, attributes, tag)
        if inside:
            inside[-1].children.append(element)
        if name == f"{_RDF} RDF":
            roots.append(element)
        inside.append(element)

    def end(name: str) -> None:
        element = inside.pop()
        element.end = element.tag.end() if element.tag["empty"] else content.index(b">", parser.CurrentByteIndex) + 1

    def text(characters: str) -> None:
        inside[-1].text += characters

    def refuse(*declaration: object) -> None:
        raise DataError("has a DOCTYPE, which XMP does not allow")

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
    parser.StartDoctypeDeclHandler, parser.buffer_text = refuse, True
    try:
        parser.Parse(content.rstrip(b"\0"), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(f"is not well-formed XML ({error})") from error
    if not roots:
        raise DataError("is not XMP")
    return roots[0]
