"""XMP packets."""

import re
from xml.dom import minidom
from xml.parsers.expat import ExpatError

_ORIENTATION = re.compile(rb"(tiff:Orientation\s*(?:=\s*[\"']|>\s*))(\d)")
# Prefixes of the namespaces that describe data appended to a file, and of Google camera's motion photo properties.
_APPENDED_DATA_NAMESPACES = (
    "http://ns.google.com/photos/1.0/container/",
    "http://ns.google.com/photos/dd/1.0/",
    "http://ns.google.com/photos/1.0/depthmap/",
    "http://ns.google.com/photos/1.0/image/",
    "http://ns.adobe.com/hdr-gain-map/",
    "http://ns.apple.com/HDRGainMap/",
    "http://ns.adobe.com/xmp/note/",
)
_VIDEO_PROPERTIES = ("MotionPhoto", "MicroVideo")


def read_orientation(xmp: bytes | None) -> int | None:
    """Return `tiff:Orientation`, or `None` if there is none."""
    match = _ORIENTATION.search(xmp or b"")
    return int(match[2]) if match else None


def list_appended_content(xmp: bytes | None) -> list[str]:
    """Name the data beside the main image that the packet declares."""
    patterns = {
        "video": rb"(MotionPhoto|MicroVideo)\s*(=\s*[\"']|>)1",
        "gain map": rb"hdr-gain-map|HDRGainMap",
        "depth map": rb"photos/1.0/depthmap|photos/dd/1.0",
    }
    return [name for name, pattern in patterns.items() if re.search(pattern, xmp or b"")]


def update_xmp(xmp: bytes) -> bytes | None:
    """Reset the orientation, and remove the properties that describe appended data, which is not copied.

    Returns:
        The packet, or `None` if it has such properties and is not well-formed.
    """
    xmp = _ORIENTATION.sub(rb"\g<1>1", xmp)
    if not any(marker.encode() in xmp for marker in (*_APPENDED_DATA_NAMESPACES, *_VIDEO_PROPERTIES)):
        return xmp
    try:
        document = minidom.parseString(xmp.rstrip(b"\0"))
    except ExpatError:
        return None
    for element in document.getElementsByTagName("*"):
        for attribute in list(element.attributes.values()):
            is_declaration = attribute.prefix == "xmlns" and attribute.value.startswith(_APPENDED_DATA_NAMESPACES)
            if is_declaration or _describes_appended_data(attribute):
                element.removeAttribute(attribute.name)
        if _describes_appended_data(element) and element.parentNode:
            element.parentNode.removeChild(element)
    return "".join(node.toxml() for node in document.childNodes).encode()


def _describes_appended_data(node: minidom.Attr | minidom.Element) -> bool:
    namespace, name = node.namespaceURI or "", node.localName or ""
    return namespace.startswith(_APPENDED_DATA_NAMESPACES) or name.startswith(_VIDEO_PROPERTIES)
