"""A sandbox takes its options under the same names as an env, with the same errors."""

import asyncio

import pytest

import agentenv
from agentenv import aio
from agentenv.sandbox.sandbox import machine_of


def spec_of_plain(**options):
    with agentenv.Sandbox(backend="namespace", **options) as box:
        return machine_of(box).spec


def spec_of_aio(**options):
    async def start():
        async with aio.Sandbox(backend="namespace", **options) as box:
            return machine_of(box._opened).spec

    return asyncio.run(start())


@pytest.mark.parametrize("spec_of", [spec_of_plain, spec_of_aio])
def test_second_names_work_and_unknown_ones_get_our_error(spec_of):
    spec = spec_of(cpu_limit=2, mem_limit="192MiB")
    assert (spec.vcpus, spec.mem_size_mib) == (2, 192)
    with pytest.raises(agentenv.ArgumentError, match="vcpus is given twice"):
        spec_of(cpu_limit=2, vcpus=1)
    with pytest.raises(agentenv.ArgumentTypeError, match="did you mean 'allowed_domains'"):
        spec_of(allowed_domain=[])
    with pytest.raises(agentenv.ArgumentTypeError, match="Unknown option 'timeout'"):
        spec_of(timeout=5)
