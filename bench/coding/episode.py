"""A row in SWE-bench's format, for the Dockerfile's bug, and an episode that mends it.

The commands have the mix of published episodes: 26 that look and edit, 7 of Python, 3 of tests
and 1 of git.
"""

import json

FILE = "sympy/ntheory/continued_fraction.py"
TESTS = "sympy/ntheory/tests/test_continued_fraction.py"
_LINE = "        p, q = a*p_1 {} p_2, a*q_1 + q_2"
_ACTIVATE = "source /opt/miniconda3/bin/activate\nconda activate testbed"

_PATCH = f"""\
--- a/{FILE}
+++ b/{FILE}
@@ -347,3 +347,3 @@
     for a in cf:
-{_LINE.format("-")}
+{_LINE.format("+")}
         p_2, q_2 = p_1, q_1
"""
_TEST_PATCH = f"""\
--- a/{TESTS}
+++ b/{TESTS}
@@ -14,2 +14,6 @@
+def test_convergents():
+    assert list(cf_c([3, 7])) == [3, Rational(22, 7)]
+
+
 def test_continued_fraction():
     assert cf_p(1, 1, 10, 0) == cf_p(1, 1, 0, 1)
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
        "instance_id": "sympy__sympy-convergents",
        "repo": "sympy/sympy",
        "version": "1.11",
        "base_commit": "base",
        "problem_statement": "The convergents of [3, 7] end in 20/7, and not in 22/7.",
        "patch": _PATCH,
        "test_patch": _TEST_PATCH,
        "FAIL_TO_PASS": json.dumps(["test_convergents"]),
        "PASS_TO_PASS": "[]",
        "image": image,
        "eval_script": _EVAL_SCRIPT,
        "log_parser": "parse_log_sympy",
        "eval_type": "pass_and_fail",
    }


def _python(expression):
    return f"python -c 'from sympy import *; print({expression})'"


_NAME = "continued_fraction_convergents"
_SCRIPT = f"from sympy import *\\nprint(list({_NAME}([3, 7])))\\n"

# Each with what its output must hold
BEFORE_THE_EDIT = [
    ("ls -F", "sympy/"),
    (f"grep -rn {_NAME} --include='*.py' sympy | head -n 30", _NAME),
    ("ls sympy/ntheory", "factor_.py"),
    (f"grep -n '^def ' {FILE}", _NAME),
    (f"sed -n 300,352p {FILE}", "p_1 - p_2"),
    (f"printf '{_SCRIPT}' >reproduce.py", ""),
    ("python reproduce.py", "20/7"),
    (f"grep -n -A12 'def test_' {TESTS}", "assert"),
    (f"sed -n 1,60p {FILE}", "import"),
    ("find sympy -name '*fraction*.py'", FILE),
    (_python("continued_fraction(S(22)/7)"), "[3, 7]"),
    (f"nl -ba {FILE} | sed -n 180,260p", "reduce"),
    ("cat sympy/ntheory/__init__.py", _NAME),
    (_python("continued_fraction_periodic(3, 2, 7)"), "[2, [1, 4, 1, 1]]"),
    ("ls bin", "test"),
    (f"bin/test {TESTS}", "[FAIL]"),
    (f"sed -n 55,70p {TESTS}", "cf_c"),
    (f"grep -n 'p_2' {FILE}", "p_1 - p_2"),
]


def commands(variant):
    """Episodes of one variant submit the same patch."""
    return [
        *BEFORE_THE_EDIT,
        (f"cp {FILE} /tmp/before.py", ""),
        (rf"sed -i 's/p_1 - p_2\(.*\)/p_1 + p_2\1  # {variant}/' {FILE}", ""),
        (f"sed -n 340,352p {FILE}", "p_1 + p_2"),
        ("python reproduce.py", "22/7"),
        (f"diff /tmp/before.py {FILE}", "p_1 + p_2"),
        ("echo 'print(continued_fraction_reduce([3, 7, 15]))' >>reproduce.py", ""),
        ("python reproduce.py", "333/106"),
        (f"bin/test {TESTS}", "[OK]"),
        (f"grep -rln {_NAME} --include='*.py' --include='*.rst' .", TESTS),
        (f"grep -n -B2 -A25 'def continued_fraction_reduce' {FILE}", "rational"),
        (_python("continued_fraction_reduce([1, 2, 3, 4, 5])"), "225/157"),
        (f"grep -n -A30 'def continued_fraction_iterator' {FILE}", "iterator"),
        (_python(f"list({_NAME}([0, 2, 1, 2]))"), "3/8"),
        ("ls sympy/ntheory/tests", "test_multinomial.py"),
        ("bin/test sympy/ntheory/tests/test_egyptian_fraction.py", "[OK]"),
        ("cat reproduce.py", "reduce"),
        ("rm reproduce.py /tmp/before.py", ""),
        (f"tail -n 20 {FILE}", "yield"),
        ("git diff", f"# {variant}"),
    ]
