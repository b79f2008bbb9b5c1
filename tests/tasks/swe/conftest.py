import pytest

from agentenv.tasks.swe import packages


@pytest.fixture(autouse=True)
def workers_end(at_the_end):
    at_the_end(packages.close)
