"""Programs written for a release keep working: a line of public.txt may grow, but never go."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import agentenv
from agentenv import cli
from agentenv._host import config
from agentenv.engine import options
from agentenv.engine.vector.env import VECTOR_OPTIONS
from agentenv.envs.registration import _BUILT_IN, family_of
from tests.compatibility.signatures import accepts
from tests.support import run_python

PINNED = Path(__file__).with_name("public.txt").read_text().splitlines()
BEYOND_ALL = [
    "aio:Env",
    "aio:Pool",
    "aio:Process",
    "aio:Sandbox",
    "distributed:DistributedEnvManager",
    "distributed:make_vec",
    "envs.web_browser:WebBrowserEnv",
    "integrations.sb3:SB3VecEnv",
    "integrations.trl:environment_factory",
]
RETURNED = [
    "aio.base:EpisodeSandbox",
    "aio.process:Reader",
    "aio.process:Writer",
    "sandbox.base:EpisodeSandbox",
    "distributed.cluster:ClusterOptions",
    "distributed.env:DistributedVectorEnv",
    "evaluation.async_recording:AsyncPoolRecorder",
    "evaluation.async_recording:AsyncRecorder",
    "evaluation.recording:PoolRecorder",
    "evaluation.recording:Recorder",
    "evaluation.recording:VectorRecorder",
    "integrations.monitoring.monitor:Monitor",
    "engine.vector.env:MachineVectorEnv",
    "engine.vector.single:MachineEnv",
]
# `make test` installs neither Ray nor the trainers.
NEEDS_EXTRA = re.compile(r"distributed|integrations(?!\.monitoring)|<ClusterOptions|<Distributed")
# Their libraries are in `.venv/harnesses`, so tests/integrations/harnesses checks these lines.
NEEDS_HARNESS = re.compile(r"integrations\.(harbor|inspect|mini_swe_agent|skyrl)")
# Users get these from us, and never call the class.
NOT_MADE = (
    "Env",
    "EpisodeSandbox",
    "ExecResult",
    "FileInfo",
    "Process",
    "Reader",
    "Writer",
    "Snapshot",
    "Outcome",
    "Result",
    "Step",
    "AsyncPoolRecorder",
    "AsyncRecorder",
    "PoolRecorder",
    "Recorder",
    "VectorRecorder",
    "Monitor",
    "DistributedVectorEnv",
)


def signature(function):
    bare = inspect.Parameter.empty
    parameters = [
        p.replace(annotation=bare) for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)) + " async" * inspect.iscoroutinefunction(function)


def describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
    elif issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
    else:
        yield name + ("" if thing.__name__ in NOT_MADE else signature(thing))
        for owner in (base for base in thing.__mro__ if base.__module__.startswith("agentenv")):
            for member in {*vars(owner), *vars(owner).get("__annotations__", ())}:
                if not member.startswith("_") and member != "checked":
                    value = getattr(thing, member, None)
                    yield f"{name}.{member}" + (
                        signature(value) if inspect.isfunction(value) else ""
                    )


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command, subparser in action.choices.items():
                yield from flags(f"{name} {command}", subparser)
        elif action.dest != "help":
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}"


def surface(*, with_extras):
    for name in agentenv.__all__:
        yield from describe(name, getattr(agentenv, name))
    for path in BEYOND_ALL + RETURNED:
        module, name = path.split(":")
        if NEEDS_EXTRA.match(module) and not with_extras:
            continue
        label = f"{module}.{name}" if path in BEYOND_ALL else f"<{name}>"
        label = f"aio.{label}" if path in RETURNED and module.startswith("aio") else label
        yield from describe(label, getattr(importlib.import_module(f"agentenv.{module}"), name))
    for env_id in _BUILT_IN:
        yield env_id + signature(family_of(env_id))
    yield from (
        f"option {name}"
        for name in (*options.OPTIONS, *VECTOR_OPTIONS, *config.VM_OPTIONS, *config.ALIASES)
    )
    yield from flags("agentenv", cli._parser())


def entries(lines):
    """Each line's name, and its signature if it has one."""
    parts = (re.fullmatch(r"([^(]*)(\(.*\))?( async)?", line).groups("") for line in lines)
    return {name + is_async: signature for name, signature, is_async in parts}


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["core", "extras"])
def surfaces(request):
    left_out = NEEDS_HARNESS if request.param else NEEDS_EXTRA
    pinned = [line for line in PINNED if not left_out.match(line)]
    return entries(pinned), entries(surface(with_extras=request.param))


def assert_has_grown_or_stayed(pinned, now):
    assert sorted(pinned.keys() - now.keys()) == []
    changed = {name: (now[name], was) for name, was in pinned.items() if was not in ("", now[name])}
    assert {name: pair for name, pair in changed.items() if not accepts(*pair)} == {}


def test_the_public_surface_has_grown_or_stayed(surfaces):
    assert_has_grown_or_stayed(*surfaces)


def test_what_is_public_is_pinned(surfaces):
    """A new name is a promise too, so it takes a line of public.txt."""
    pinned, now = surfaces
    assert sorted(now.keys() - pinned.keys()) == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, d=2, *rest, c=None, e=3, **options)", True),
        ("(a=0, b=1, c=None, **others)", True),
        ("(a, *, c=None, **options)", False),
        ("(b, a=1, *, c=None, **options)", False),
        ("(a, b=2, *, c=None, **options)", False),
        ("(a, b, *, c=None, **options)", False),
        ("(a, *, b=1, c=None, **options)", False),
        ("(a, /, b=1, *, c=None, **options)", False),
        ("(a, b=1, *, c=None, d, **options)", False),
        ("(a, b=1, *, c=None)", False),
    ],
)
def test_a_signature_may_grow_but_never_shrink(new, fits):
    assert accepts(new, "(a, b=1, *, c=None, **options)") == fits


def test_importing_loads_no_optional_dependency():
    code = "import sys, agentenv, agentenv.aio, agentenv.cli; print(*sys.modules)"
    heavy = {
        "PIL",
        "harbor",
        "inspect_ai",
        "mcp",
        "matplotlib",
        "openenv",
        "prometheus_client",
        "pydantic",
        "ray",
        "starlette",
        "torch",
        "trl",
    }
    assert not heavy & set(run_python(code).split())
