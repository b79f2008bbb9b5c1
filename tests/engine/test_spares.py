"""A spare gives way to quick steps, until they pause or its episode is wanted."""

import itertools

import pytest

from agentenv._host.config import VmConfig
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.sandbox.resolution.machines import resolve
from tests.support import AMPLE, eventually


@pytest.mark.parametrize("ending", ["lull", "acquire", "successor"])
def test_a_deferred_spare_starts_at_last(at_the_end, ending):
    spec, steps, seen = LaunchSpec(resolve(VmConfig(backend="namespace"))), itertools.count(), []
    at_the_end((provisioner := Provisioner(at_the_end)).close)
    future = provisioner.future(spec)
    future.defer(lambda: seen.append(next(steps)) or seen[-1], 100 * AMPLE)
    future.prefetch()
    eventually(lambda: len(seen) > 3)
    assert not future.done

    if ending == "lull":
        steps = itertools.repeat(0)
    else:
        (future := provisioner.future(spec, future) if ending == "successor" else future).acquire()
    assert future.wait(AMPLE)
    assert future.result().machine
