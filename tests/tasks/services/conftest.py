import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def inetd(tmp_path_factory):
    path = tmp_path_factory.mktemp("inetd") / "inetd"
    source = Path(__file__).with_name("inetd.c")
    subprocess.run(["cc", "-Wall", "-Wextra", source, "-o", path], check=True)
    return path
