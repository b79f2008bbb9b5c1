"""The compiled core, and the thin Python that owns its descriptors."""

from pathlib import Path

try:
    from agentenv._core.batch import Batch
    from agentenv._core.host import ffi, lib
except ModuleNotFoundError as error:
    if not (error.name or "").startswith(__name__):
        raise
    raise ImportError(
        f"agentenv was imported from {Path(__file__).parents[1]}, where its C core is not built. "
        "In a checkout, run `make` or `pip install -e .`; to use an installed copy, run Python "
        "from another directory."
    ) from None

GUEST_AGENT = Path(__file__).with_name("guest-agent")

__all__ = ["GUEST_AGENT", "Batch", "ffi", "lib"]
