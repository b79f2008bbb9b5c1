"""Whether every call that fitted a released signature still fits, with the same meaning."""

import ast
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
REST = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse(signature):
    """The parameters of a line's "(...)", with each default as its text."""
    text = signature.replace("<factory>", "...")
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    positional = [(a, Parameter.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    positional += [(a, Parameter.POSITIONAL_OR_KEYWORD) for a in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    rows = [(*each, default) for each, default in zip(positional, defaults, strict=True)]
    rows += [
        (argument, Parameter.KEYWORD_ONLY, default)
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    rows += [(arguments.vararg, REST[0], None), (arguments.kwarg, REST[1], None)]
    return [
        Parameter(argument.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for argument, kind, default in rows
        if argument
    ]


def accepts(new_signature, old_signature):
    old, new = parse(old_signature), parse(new_signature)
    by_position = [each for each in new if each.kind in POSITIONAL]
    by_name = {each.name: each for each in new if each.kind in BY_NAME}
    kept = []
    for index, was in enumerate(old):
        if was.kind in REST:
            now = next((each for each in new if each.kind == was.kind), None)
        elif was.kind == Parameter.KEYWORD_ONLY:
            now = by_name.get(was.name)
        else:
            now = by_position[index] if index < len(by_position) else None
            if was.kind in BY_NAME and now is not by_name.get(was.name):
                return False
        if not now or was.default not in (Parameter.empty, now.default):
            return False
        kept.append(now)
    return all(e in kept or e.kind in REST or e.default is not Parameter.empty for e in new)
