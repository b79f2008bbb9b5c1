"""The adapters' lines of public.txt. It pins only the members that the docs show."""

import skyrl_gym
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from agentenv.integrations import harbor, inspect, mini_swe_agent, skyrl
from tests.compatibility import test_public_names as names


def surface():
    for adapter in (harbor.Provider, inspect.Options, mini_swe_agent.Environment, skyrl.Rollout):
        yield from names.describe(f"{adapter.__module__}.{adapter.__name__}", adapter)
    yield from names.describe("integrations.mini_swe_agent.<Config>", mini_swe_agent.Config)
    if registry_find_sandboxenv("agentenv") is inspect.Provider:
        yield "integrations.inspect registers agentenv"
    if "agentenv" in skyrl_gym.registry:
        yield "integrations.skyrl registers agentenv"


def test_the_adapters_have_grown_or_stayed():
    pinned = filter(names.NEEDS_HARNESS.match, names.PINNED)
    now = (line.removeprefix("agentenv.") for line in surface())
    names.assert_has_grown_or_stayed(names.entries(pinned), names.entries(now))
