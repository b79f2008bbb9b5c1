"""The problem that a row of a trainer's dataset stands for."""

import json
import zlib
from collections.abc import Mapping
from typing import Any


def seed_of(row: Mapping[str, Any]) -> Any:
    """Its `seed`, or else one made of its content. A group shares its row, and so its problem."""
    if (seed := row.get("seed")) is not None:
        return seed
    return zlib.crc32(json.dumps(row, sort_keys=True, default=lambda _: None).encode()) >> 1
