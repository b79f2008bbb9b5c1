import os

import pytest


def test_adds():
    pass


def test_fails():
    raise AssertionError("\x1b[31m<red> \0")


def test_skips():
    pytest.skip("later")


@pytest.mark.xfail
def test_expected_failure():
    raise AssertionError


def test_crashes():
    os._exit(1)


class TestSum:
    @pytest.mark.parametrize("text", ["a/b.py::c", "é <&>"])
    def test_many(self, text):
        pass
