"""Tells from a script's output that it could not download its tools."""

import itertools
import re

from agentenv.machines.network.variables import looks_offline
from agentenv.tasks.grading.scores import Grade

_LACKS_A_TOOL = re.compile(r": (command )?not found|No module named|env: No such file")
_RAN_TESTS = re.compile(r"\b\d+ (passed|failed|errors?)\b.* in \d|^Ran \d+ tests?\b", re.MULTILINE)
_IS_COMPLAINT = re.compile(r" |ERROR|E: |npm ")  # a line that goes on from an installer's error
_APT_WARNING = re.compile(r"W: |  Temporary failure resolving")  # `apt-get update` goes on.

CUT_OFF = (
    "The verifier tries to download something that it cannot reach. Put its tools in the image, or "
    "open their hosts for the verifier in allowed_domains. See docs/harbor.md."
)


def lacks_a_download(output: str) -> bool:
    """Whether a failed download kept a script from its work. Many go on well without one."""
    lines = [line for line in output.splitlines() if line.strip()]
    since_first = list(itertools.dropwhile(lambda line: not looks_offline(line), lines))
    if _RAN_TESTS.search("\n".join(since_first)):
        return False
    if any(map(_LACKS_A_TOOL.search, since_first)):
        return True
    last_words = itertools.takewhile(_IS_COMPLAINT.match, reversed(since_first))
    ending = since_first[-1 - len(list(last_words)) :]
    return any(looks_offline(line) and not _APT_WARNING.match(line) for line in ending)


def is_cut_off(grade: Grade) -> bool:
    """Whether its verifier gave nothing, and ran no test, for lack of a download."""
    ran_tests = any(status != "missing" for status in grade.tests.values())
    return grade.score <= 0 and not ran_tests and lacks_a_download(grade.output)
