"""Reading and editing XMP. A property is named as in "dc:description", with the usual prefix of its namespace."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

from lxml import etree

from raincap.errors import DataError

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE, _DEFAULT = "{http://www.w3.org/XML/1998/namespace}lang", "x-default"
_NAMESPACES = {
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "aux": "http://ns.adobe.com/exif/1.0/aux/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "raincap": "urn:raincap:xmp/1/",  # The 1 is the version of what raincap records there.
}
_PREFIXES = {namespace: prefix for prefix, namespace in _NAMESPACES.items()}
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF[1:-1]}"/></x:xmpmeta>'.encode()
_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Xmp:
    """One packet or sidecar. What is not edited stays, comments and prefixes included. `bytes` writes it out."""

    def __init__(self, content: bytes = b"") -> None:
        """Raises DataError if `content` is neither XMP nor empty."""
        # A raw developer's masks can pass libxml2's usual limit on the length of a text.
        parser = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True)
        try:
            self._tree = etree.fromstring(content.rstrip(b"\0 \t\r\n") or _EMPTY, parser).getroottree()
        except etree.XMLSyntaxError as error:
            raise DataError(f"is not well-formed XML ({error.msg})") from error
        if self._tree.docinfo.doctype:
            raise DataError("has a DOCTYPE, which XMP does not allow")
        if (rdf := next(self._tree.iter(f"{_RDF}RDF"), None)) is None:
            raise DataError("is not XMP")
        self._rdf = rdf

    def __bytes__(self) -> bytes:
        return etree.tostring(self._tree, encoding="utf-8") + b"\n"

    def __bool__(self) -> bool:
        return bool(len(self._rdf))

    def texts(self, name: str) -> list[str]:
        """A property's text in each language, or the items of its list. Empty ones are left out."""
        found = [description.get(_tag(name), "") for description in self._rdf.iterfind("*")]
        for element in self._elements(name):
            found += [element.text or "", *map(_text, element.iterfind("*/*"))]
        return [text.strip() for text in found if text.strip()]

    def set_text(self, name: str, text: str) -> None:
        """Replace the default language's text, and keep its translations."""
        languages = self._container(name, "Alt")
        items = languages.findall("*")
        old = {item.text for item in items if item.get(_LANGUAGE, _DEFAULT) == _DEFAULT}
        for item in items:
            # Editors repeat the default under its own language, where it would hide the new text.
            if item.text in old and item.get(_LANGUAGE, "en").lower().startswith((_DEFAULT, "en")):
                languages.remove(item)
        languages.insert(0, _item(text, _DEFAULT))

    def set_list(self, name: str, items: Sequence[str]) -> None:
        """The items that it has already stay as they are written."""
        listed = self._container(name, *(["Seq", "Bag"] if name == "digiKam:TagsList" else ["Bag", "Seq"]))
        had = {_text(item): item for item in listed.iterfind("*")}
        listed[:] = [had[text] if text in had else _item(text) for text in dict.fromkeys(items)]

    def remove(self, name: str) -> None:
        for element in list(self._elements(name)):
            element.getparent().remove(element)
        for description in self._rdf.iterfind("*"):
            description.attrib.pop(_tag(name), None)

    def adopt(self, other: "Xmp", name: str) -> None:
        """Take a text from `other`, with its translations."""
        self.remove(name)
        if (languages := other._rdf.find(f"*/{_tag(name)}/{_RDF}Alt")) is not None:
            self._description().append(deepcopy(languages.getparent()))
        elif texts := other.texts(name):
            self.set_text(name, texts[0])

    def only(self, wanted: Callable[[str, str], bool]) -> "Xmp":
        """A new packet of the texts that are `wanted`, given their property's name. Nothing else is in it."""
        new = Xmp()
        attributes = [pair for description in self._rdf.iterfind("*") for pair in description.items()]
        for name, text in [*attributes, *((each.tag, each.text or "") for each in self._rdf.iterfind("*/*"))]:
            if text.strip() and wanted(_name(name), text):
                new._add(name).text = text
        for container in (each for kind in ("Alt", "Bag", "Seq") for each in self._rdf.iterfind(f"*/*/{_RDF}{kind}")):
            name = container.getparent().tag
            if kept := [item for item in container.iterfind("*") if item.text and wanted(_name(name), item.text)]:
                items = [_item(item.text, item.get(_LANGUAGE)) for item in kept]
                etree.SubElement(new._add(name), container.tag).extend(items)
        return new

    def without(self, unwanted: Callable[[str], object]) -> "Xmp":
        """A copy with no property, at any depth, for whose "{namespace}name" `unwanted` is true."""
        copy = Xmp(bytes(self))
        for element in copy._rdf.findall(".//*"):
            if unwanted(element.tag):
                element.getparent().remove(element)
            for name in filter(unwanted, element.keys()):
                del element.attrib[name]
        return copy

    def _elements(self, name: str) -> Iterator[etree._Element]:
        return self._rdf.iterfind(f"*/{_tag(name)}")

    def _container(self, name: str, *kinds: str) -> etree._Element:
        """The property's, if it is of one of these kinds. Otherwise a new one of the first kind takes its place."""
        for element in self._elements(name):
            for container in element.iterchildren(*(_RDF + kind for kind in kinds)):
                return container
        self.remove(name)
        return etree.SubElement(self._add(_tag(name)), _RDF + kinds[0])

    def _add(self, tag: str) -> etree._Element:
        prefix = _name(tag).partition(":")[0]
        return etree.SubElement(self._description(), tag, nsmap={prefix: _NAMESPACES[prefix]})

    def _description(self) -> etree._Element:
        if self._rdf.find("*") is None:
            etree.SubElement(self._rdf, f"{_RDF}Description", {f"{_RDF}about": ""})
        return self._rdf.find("*")


def as_xml_text(text: str) -> str:
    """With a space for each character that XML cannot hold."""
    return _NOT_XML.sub(" ", text)


def _tag(name: str) -> str:
    prefix, _, local = name.partition(":")
    return f"{{{_NAMESPACES[prefix]}}}{local}"


def _name(tag: str) -> str:
    namespace, _, local = tag[1:].partition("}")
    return f"{_PREFIXES.get(namespace, '')}:{local}"


def _text(element: etree._Element) -> str:
    return "".join(element.itertext()).strip()


def _item(text: str, language: str | None = None) -> etree._Element:
    item = etree.Element(f"{_RDF}li", {_LANGUAGE: language} if language else {})
    item.text = as_xml_text(text)
    return item
