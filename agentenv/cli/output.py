"""Prints results, as JSON or for people. What a guest wrote must not drive the user's terminal."""

import argparse
import json
import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def print_result(arguments: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(data, indent=2) if arguments.json else printable(text))
