"""The one platform that a build can have: the host's."""

import re

from agentenv.images.oci import ARCHITECTURE

PLATFORM = f"linux/{ARCHITECTURE}"

PLATFORM_ARGUMENTS = {
    f"{side}{what}": value
    for side in ("BUILD", "TARGET")
    for what, value in {"PLATFORM": PLATFORM, "OS": "linux", "ARCH": ARCHITECTURE}.items()
}

_SYNONYMS = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_SPECIFIER = re.compile(r"linux|linux/([\w-]+)(?:/(?:v?[\d.]+)?)?|([\w-]+)")


def is_native(specifier: str) -> bool:
    """As in containerd, case does not matter, and a half that is left out is the host's."""
    if not (match := _SPECIFIER.fullmatch(specifier.lower())):
        return False
    architecture = match[1] or match[2] or ARCHITECTURE
    return _SYNONYMS.get(architecture, architecture) == ARCHITECTURE
