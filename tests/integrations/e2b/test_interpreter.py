"""The code interpreter."""

import base64

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

# Older clients do not say which sandbox they mean, unless by a host name.
pytestmark = [pytest.mark.isolated, pytest.mark.new_sdk]


@pytest.fixture
def sandbox(server):
    return Sandbox.create(envs={"A": "a"})


def test_cells_share_variables_and_give_output_results_and_errors(sandbox):
    first = sandbox.run_code("import os\nx = 41\nprint('é')\n!echo $A $B >&2", envs={"B": "b"})
    assert ["".join(log) for log in (first.logs.stdout, first.logs.stderr)] == ["é\n", "a b\n"]
    second = sandbox.run_code("[x + 1, os.getenv('B'), os.getcwd()]")
    assert (second.results[0].json, second.execution_count) == ([42, None, "/home/user"], 2)
    assert sandbox.run_code("'word'").text == "word"
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback

    code = "import pandas\n(table := pandas.DataFrame({'a': [1, 2]})).plot()\ntable"
    table, plot = sandbox.run_code(code).results
    assert (table.data, table.is_main_result, plot.is_main_result) == ({"a": [1, 2]}, True, False)
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")


def test_contexts_are_apart(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; (x := os.getcwd())", context=context).text == "/tmp"
    assert sandbox.run_code("x").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert [each.id for each in sandbox.list_code_contexts()] == ["default"]
    with pytest.raises(SandboxException, match="does not support the language 'r'"):
        sandbox.run_code("1", language="r")


def test_a_cell_that_times_out_is_interrupted_and_a_death_is_an_error(sandbox):
    sandbox.run_code("import os; x = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=1)
    assert sandbox.run_code("x").text == "1"
    assert "exit code 3" in sandbox.run_code("os._exit(3)").error.value
    assert sandbox.run_code("x").error.name == "NameError"
