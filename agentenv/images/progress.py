"""Progress bars. They show only on a terminal, and only for work that takes a while."""

from typing import Any

from tqdm import tqdm


def byte_bar(label: str, total: int | None = None) -> "tqdm[Any]":
    return tqdm(
        desc=label, total=total, unit="B", unit_scale=True, disable=None, delay=0.5, leave=False
    )
