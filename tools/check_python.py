"""Says plainly what this Python lacks, before a build fails on it obscurely."""

import importlib.util
import os
import sys
import sysconfig

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("agentenv needs Python 3.11 or later. Name one with `make PYTHON=python3.12`.")
has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
if not has_headers or not importlib.util.find_spec("ensurepip"):
    sys.exit(
        "This Python lacks its headers or venv. Run `sudo apt install python3-dev python3-venv`."
    )
