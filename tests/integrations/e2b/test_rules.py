"""Rules about addresses and sites, as pure functions."""

from ipaddress import ip_address

import pytest

from agentenv._host.network_rules import Allowlist
from agentenv.integrations.e2b.app import is_from_another_site
from agentenv.integrations.e2b.network import rules_for
from agentenv.integrations.e2b.records import Network

ALL = "0.0.0.0/0"
ID, OTHER = "a" * 24, "b" * 24


@pytest.mark.parametrize(
    ("opened", "asked", "host", "address", "is_admitted"),
    [
        ("*", {}, "a.com", "8.8.8.8", True),
        ("a.com", {"allowed": ["b.com", ALL]}, "b.com", "8.8.8.8", False),
        ("*", {"allowed": ["10.0.0.1"]}, "10.0.0.1", "10.0.0.1", False),
        ("*", {"allowed": ["a.com", "10.0.0.1"]}, "a.com", "10.0.0.1", False),
        ("*", {"has_internet": False}, "a.com", "8.8.8.8", False),
        ("*", {"denied": [ALL]}, "2001:4860::1", "2001:4860::1", False),
        ("*", {"denied": [ALL], "allowed": ["*.a.com"]}, "b.a.com", "8.8.8.8", True),
        ("*", {"denied": [ALL], "allowed": ["*.a.com"]}, "b.com", "8.8.8.8", False),
        ("*", {"denied": [ALL], "allowed": [ALL]}, "b.com", "8.8.8.8", True),
        ("*", {"denied": ["8.8.0.0/16"]}, "a.com", "8.8.8.8", False),
        ("*", {"denied": ["8.8.0.0/16"]}, "a.com", "9.9.9.9", True),
        ("*", {"denied": ["8.8.0.0/16"], "allowed": ["8.8.8.8"]}, "8.8.8.8", "8.8.8.8", True),
    ],
)
def test_a_client_can_only_narrow_the_network(opened, asked, host, address, is_admitted):
    rules = rules_for(Allowlist.parse([opened]), Network(**asked)).agent
    assert is_admitted == (
        rules.admits_host(host, 443) and rules.admits_address(ip_address(address), 443)
    )


@pytest.mark.parametrize(
    ("origin", "host", "is_refused"),
    [
        (None, "a.com", False),
        (f"https://3000-{ID}.a.com", f"8000-{ID}.a.com", False),
        (f"https://8000-{OTHER}.a.com", f"8000-{ID}.a.com", True),
        (f"https://8000-{ID}.a.com.b.com", f"8000-{ID}.a.com", True),
        (f"https://8000-{ID}.a.com", "a.com", True),
        ("https://a.com", "a.com", True),
        ("null", f"8000-{ID}.a.com", True),
    ],
)
def test_only_a_sandboxs_own_pages_are_served(origin, host, is_refused):
    assert is_from_another_site(origin, host) == is_refused
