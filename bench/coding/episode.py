"""A row in SWE-bench's format, for the Dockerfile's bug, and an episode that mends it.

The commands have the mix of published episodes: 26 that look and edit, 7 of Python, 3 of tests
and 1 of git.
"""

import json

FILE, TESTS = "sympy/ntheory/factor_.py", "sympy/ntheory/tests/test_factor_.py"
_LINE = "    n = Mul(*[v + {} for k, v in factorint(n).items() if k > 1])"
_ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"

_PATCH = f"""\
--- a/{FILE}
+++ b/{FILE}
@@ -1667,3 +1667,3 @@
         return 0
-{_LINE.format(2)}
+{_LINE.format(1)}
     if n and proper:
"""
_TEST_PATCH = f"""\
--- a/{TESTS}
+++ b/{TESTS}
@@ -466,2 +466,3 @@
 def test_divisor_count():
+    assert divisor_count(36) == 9
     assert divisor_count(0) == 0
"""
_EVAL_SCRIPT = f"""\
#!/bin/bash
set -uxo pipefail
{_ACTIVATE}
cd /testbed
git config --global --add safe.directory /testbed
git status
git -c core.fileMode=false diff base
{_ACTIVATE}
python -m pip install -e .
git checkout base {TESTS}
git apply -v - <<'END'
{_TEST_PATCH}END
: '>>>>> Start Test Output'
bin/test {TESTS}
: '>>>>> End Test Output'
git checkout base {TESTS}
"""


def row(image):
    return {
        "instance_id": "sympy__sympy-divisors",
        "repo": "sympy/sympy",
        "version": "1.11",
        "base_commit": "base",
        "problem_statement": "divisor_count(6) gives 9, and not 4.",
        "patch": _PATCH,
        "test_patch": _TEST_PATCH,
        "FAIL_TO_PASS": json.dumps(["test_divisor_count", "test_divisors_and_divisor_count"]),
        "PASS_TO_PASS": json.dumps(["test_factorint", "test_totient", "test_divisors"]),
        "image": image,
        "eval_script": _EVAL_SCRIPT,
        "log_parser": "parse_log_sympy",
        "eval_type": "pass_and_fail",
    }


def _python(expression):
    return f"python -c 'from sympy import *; print({expression})'"


# Each with what its output must hold
BEFORE_THE_EDIT = [
    ("ls -F", "sympy/"),
    ("grep -rn divisor_count --include='*.py' sympy | head -n 30", FILE),
    ("ls sympy/ntheory", "factor_.py"),
    (f"grep -n '^def ' {FILE}", "divisor_count"),
    (f"sed -n 1630,1675p {FILE}", "v + 2"),
    ("printf 'from sympy import *\\nprint(divisor_count(6))\\n' >reproduce.py", ""),
    ("python reproduce.py", "9"),
    (f"grep -n -A12 'def test_divisor_count' {TESTS}", "assert"),
    (f"sed -n 1,60p {FILE}", "import"),
    ("find sympy -name '*factor*.py'", FILE),
    (_python("factorint(6)"), "{2: 1, 3: 1}"),
    (f"nl -ba {FILE} | sed -n 1560,1630p", "divisors"),
    ("cat sympy/ntheory/__init__.py", "divisor_count"),
    (_python("divisors(6)"), "[1, 2, 3, 6]"),
    ("ls bin", "test"),
    (f"bin/test {TESTS}", "failed"),
    (f"sed -n 296,335p {TESTS}", "divisor_count"),
    (f"grep -n 'v + ' {FILE}", "v + 2"),
]


def commands(variant):
    """Episodes of one variant submit the same patch."""
    return [
        *BEFORE_THE_EDIT,
        (f"cp {FILE} /tmp/before.py", ""),
        (rf"sed -i 's/\[v + 2 for k, v\(.*\)/[v + 1 for k, v\1  # {variant}/' {FILE}", ""),
        (f"sed -n 1660,1672p {FILE}", "v + 1"),
        ("python reproduce.py", "4"),
        (f"diff /tmp/before.py {FILE}", "v + 1"),
        ("echo 'print(divisor_count(36), divisor_count(6, proper=True))' >>reproduce.py", ""),
        ("python reproduce.py", "9 3"),
        (f"bin/test {TESTS}", "[OK]"),
        ("grep -rln divisor_count --include='*.py' --include='*.rst' .", TESTS),
        (f"grep -n -B2 -A25 'def proper_divisor_count' {FILE}", "proper"),
        (_python("proper_divisor_count(28)"), "5"),
        (f"grep -n -A30 'def udivisor_count' {FILE}", "unitary"),
        (_python("divisor_sigma(6, 0)"), "4"),
        ("ls sympy/ntheory/tests", "test_multinomial.py"),
        ("bin/test sympy/ntheory/tests/test_multinomial.py", "[OK]"),
        ("cat reproduce.py", "proper"),
        ("rm reproduce.py /tmp/before.py", ""),
        (f"tail -n 20 {FILE}", "return"),
        ("git diff", f"# {variant}"),
    ]
