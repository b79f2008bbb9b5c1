"""The allowlist, as pure functions: nothing here is contacted."""

import pytest

import agentenv
from agentenv._host.network_rules import Allowlist, Rules, guest_addresses, parse_address
from agentenv.engine.security_policy import SecurityPolicy
from agentenv.machines.network.forwarding import Refusal
from agentenv.machines.network.proxy import parse_target


@pytest.mark.parametrize(
    ("entry", "admitted", "refused"),
    [
        (
            "example.com",
            ["example.com", "EXAMPLE.com.", "a.b.example.com"],
            ["example.com.evil.test", "badexample.com", "com", "example.com\0.evil.test", ""],
        ),
        ("*.example.com", ["a.example.com"], ["example.com", "aexample.com"]),
        ("bücher.example", ["xn--bcher-kva.example"], ["bucher.example"]),
        ("example.com:8080", [], ["example.com"]),
        ("10.0.0.0/8", ["10.1.2.3", "::ffff:10.1.2.3"], ["11.0.0.1", "10.1.2.3.example"]),
        ("[::1]:443", ["::1"], ["::2"]),
        ("*", ["any.example", "8.8.8.8"], ["127.0.0.1", "169.254.169.254", "fe80::1"]),
    ],
)
def test_hosts_match_by_whole_labels(entry, admitted, refused):
    allowlist = Allowlist.parse([entry])
    assert [host for host in admitted + refused if allowlist.admits_host(host, 443)] == admitted


@pytest.mark.parametrize(
    "text",
    [
        "127.0.0.1",
        "0.0.0.0",
        "10.0.0.1",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.169.254",
        "100.64.0.1",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "::ffff:127.0.0.1",
        "64:ff9b::7f00:1",
        "2002:7f00:1::",
    ],
)
def test_a_name_that_resolves_inward_is_refused_unless_its_address_is_listed(text):
    address = parse_address(text)
    assert not Allowlist.parse(["example.com", "*"]).admits_address(address, 80)
    assert Allowlist.parse(["example.com", text]).admits_address(address, 80)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("example.com", "must be a list"),
        (["https://example.com/"], "no scheme or path"),
        (["a.*.com"], "no scheme or path"),
        ({"agnet": []}, "did you mean 'agent'"),
        (["a.example"] * 10_001, "more than 10000"),
    ],
)
def test_a_bad_rule_is_named(value, complaint):
    with pytest.raises(agentenv.AgentEnvError, match=complaint):
        Rules.parse(value)


def test_the_host_that_is_checked_is_the_one_that_is_connected_to():
    assert parse_target(b"GET", b"http://good.example@bad.example/?q") == ("bad.example", 80, "/?q")
    assert parse_target(b"CONNECT", b"[::1]:443")[:2] == ("::1", 443)
    for method, target in [
        (b"GET", b"/"),
        (b"GET", b"ftp://a/"),
        (b"CONNECT", b"a"),
        (b"CONNECT", b"a:99999"),
    ]:
        with pytest.raises(Refusal):
            parse_target(method, target)


def test_a_task_that_must_have_no_network_gets_none():
    task = agentenv.Task("", allowed_domains={"agent": [], "build": ["a.example"]})
    rules = SecurityPolicy.of({"agent": ["*"], "verifier": ["*"]}, None).network_for(task)
    assert rules == Rules.parse({"agent": [], "build": ["a.example"], "verifier": ["*"]})


@pytest.mark.parametrize(
    ("entries", "host", "expected"),
    [
        (["127.0.0.1:81"], "127.0.0.1", ["127.0.0.1"]),
        (["127.0.0.1:80"], "127.0.0.1", []),
        (["*"], "0.0.0.0", ["0.0.0.0"]),
        (["localhost:80"], "localhost", []),
        (["localhost:81"], "app.localhost", ["127.0.0.1", "::1"]),
        (["*"], "agentenv-0123abcd", ["127.0.1.1"]),
        (["localhost", "127.0.0.1"], "localhost", []),
        ([], "example.com", []),
        ([], "10.0.0.1", []),
    ],
)
def test_loopback_is_the_guests_unless_the_rules_give_it_to_the_host(entries, host, expected):
    assert list(map(str, guest_addresses(Allowlist.parse(entries), host, 80))) == expected
