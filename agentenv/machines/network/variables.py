"""The proxy as a guest's programs see it: their variables, and their complaints."""

import re
from collections.abc import Sequence

from agentenv._core import PROXY_PORT
from agentenv._host.network_rules import Allowlist, Rules

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

_COMPLAINTS = re.compile(
    r"could not resolve|failure (in name resolution|resolving)|network is unreachable|dns error"
    r"|name or service not known|unable to locate package|\bENOTFOUND\b"
    r"|failed to (fetch|download):? (`|\S*://)"
    r"|EAI_AGAIN|not in allowed_domains|tunnel (connection )?failed"
    r"|from versions: none|not found in the provided package locations",
    re.IGNORECASE,
)


def proxy_variables(rules: Rules, phase: str, neighbours: Sequence[str] = ()) -> dict[str, str]:
    """What sends a phase's pip, apt, curl and git to the proxy, which can say why it refuses."""
    allowlist: Allowlist | None = getattr(rules, phase)
    if allowlist is None:
        return {}
    url = f"http://127.0.0.1:{PROXY_PORT}"
    # Loopback is the guest's own, unless the rules name it.
    local = ",".join([*(host for host in _LOOPBACK if not allowlist.lists(host)), *neighbours])
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": local}
    return variables | {name.upper(): value for name, value in variables.items()}


def looks_offline(output: str) -> bool:
    """Whether a guest's program has complained as they do when a host is out of reach."""
    return bool(_COMPLAINTS.search(output))
