import os
import subprocess

import pytest

START = int(os.environ["AGENTENV_SEED"]) % 100


@pytest.mark.parametrize(
    ("offsets", "middle"), [([0], 0), ([0, 1, 5], 1), ([5, 0, 1], 1), ([0, 1, 2, 9], 1.5)]
)
def test_median(offsets, middle):
    code = f"import stats; print(stats.median({[START + offset for offset in offsets]}))"
    printed = subprocess.check_output(["untrusted", "python", "-c", code], timeout=20)
    assert float(printed) == START + middle
