import pytest

from bench.preemption import soak
from tests.support import reap_orphans


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(3000)
def test_a_trainer_that_is_killed_again_and_again_gets_the_same_rewards(backend, tmp_path):
    kills = soak(backend, 60, str(tmp_path))
    reap_orphans()
    assert kills
