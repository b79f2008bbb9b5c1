"""The compiled core, and the thin Python that owns its descriptors."""

from pathlib import Path

try:
    from agentenv._core.batch import Batch, SlotState, SlotTable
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

# The protocol's limits, in bytes, and its one well-known port.
MIN_OUTPUT: int = lib.WIRE_MIN_OUTPUT
MAX_OUTPUT: int = lib.WIRE_MAX_OUTPUT
MAX_ACTION: int = lib.WIRE_MAX_ACTION
MAX_ANSWER: int = lib.WIRE_MAX_ANSWER
MAX_REWARD = 64 << 20
NO_NEW_PRIVILEGES: int = 1 << lib.WIRE_NO_NEW_PRIVILEGES_BIT
PROXY_PORT: int = lib.WIRE_PROXY_PORT

__all__ = [
    "GUEST_AGENT",
    "MAX_ACTION",
    "MAX_ANSWER",
    "MAX_OUTPUT",
    "MAX_REWARD",
    "MIN_OUTPUT",
    "PROXY_PORT",
    "Batch",
    "SlotState",
    "SlotTable",
    "ffi",
    "lib",
]
