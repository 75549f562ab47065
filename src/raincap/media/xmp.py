"""IPTC's alt text in an XMP sidecar.

Edits are spliced into the bytes. Writing a parsed tree out again would rename prefixes, drop comments or
fold the line breaks in attributes, and a sidecar often holds someone's ratings and raw development.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from raincap.errors import DataError

ALT_TEXT, EXTENDED = "AltTextAccessibility", "ExtDescrAccessibility"
LONGEST_ALT_TEXT = 250  # characters, by the IPTC standard

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_IPTC = "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/"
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


def has_alt_text(content: bytes, name: str = ALT_TEXT) -> bool:
    """In any language. Raises DataError if `content` is not XMP."""
    return any(
        text.strip()
        for description in _parse(content.strip() or _NEW).children
        for text in (
            description.attributes.get(f"{_IPTC} {name}", ""),
            *(element.all_text() for element in description.find(f"{_IPTC} {name}")),
        )
    )


def with_alt_text(content: bytes, text: str, *, overwrite: bool) -> bytes:
    """Set the alt text. A longer text than IPTC allows is cut, and stored whole as the extended description."""
    content, text = content if content.strip() else _NEW, _NOT_XML.sub(" ", text)
    if len(text) > LONGEST_ALT_TEXT:
        if overwrite or not has_alt_text(content, EXTENDED):
            content = _set(content, EXTENDED, text)
        sentences = re.match(r".*[.!?](?= )", text[: LONGEST_ALT_TEXT + 1])
        text = sentences[0] if sentences else textwrap.wrap(text, LONGEST_ALT_TEXT - 1)[0] + "…"
    return _set(content, ALT_TEXT, text)


def _set(content: bytes, name: str, text: str) -> bytes:
    """Replace the default language's text, and keep its translations."""
    rdf = _parse(content)
    for description in rdf.children:
        for element in description.find(f"{_IPTC} {name}"):
            for languages in element.find(f"{_RDF} Alt"):
                if languages.children:
                    return _set_default(content, languages, text)
            return _set(content[: element.tag.start()] + content[element.end :], name, text)
        if f"{_IPTC} {name}" in description.attributes:  # Not standard, as it has no language.
            for attribute in _ATTRIBUTE.finditer(content, *description.tag.span()):
                if attribute[1].endswith(f":{name}".encode()):
                    return _set(content[: attribute.start()] + content[attribute.end() :], name, text)

    about = rdf.children[0].attributes.get(f"{_RDF} about", "") if rdf.children else ""
    added = _ascii(
        f' <rdf:Description xmlns:rdf="{_RDF}" rdf:about={quoteattr(about)}\n  xmlns:Iptc4xmpCore="{_IPTC}">\n'
        f"  <Iptc4xmpCore:{name}>\n   <rdf:Alt>{_item('rdf:li', text)}</rdf:Alt>\n  </Iptc4xmpCore:{name}>\n"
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
