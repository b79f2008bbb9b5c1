"""MiniWoB++ as tasks, from the pages in the `miniwob` package."""

import importlib.util
import re
import shlex
from pathlib import Path

from agentenv.envs.common import guest_files, guest_server
from agentenv.envs.web_browser.miniwob_solutions import SOLUTIONS
from agentenv.errors import HostError
from agentenv.tasks.task import Task

_PORT = 8001

# The page's own clock is stopped, and its score board hidden. The mark tells this very page from a
# reloaded or an easier one.
_START = """(async seed => {
    for (const id of ["reward-display", "click-canvas"])
        document.getElementById(id).style.display = "none";
    document.documentElement.style.overflow = "hidden";
    core.countdownTimer = () => {};
    core.EPISODE_MAX_TIME = 2 ** 31 - 1;
    Math.seedrandom(seed);
    core.setDataMode("train");
    core.startEpisodeReal();
    core.startEpisodeReal = () => {};  // so that no second click can draw another problem
    while (!WOB_TASK_READY) await new Promise(go => setTimeout(go, 10));
    window.agentenvEpisode = "ours";
    const goal = core.getUtterance();
    return goal.utterance ?? goal;
})"""
_IS_OURS = 'window.agentenvEpisode === "ours"'
_IS_OVER = f"!({_IS_OURS}) || WOB_DONE_GLOBAL"
_REWARD = f"{_IS_OURS} && WOB_DONE_GLOBAL ? +WOB_RAW_REWARD_GLOBAL : 0"


def miniwob_tasks() -> tuple[Task, ...]:
    """Every task that the `miniwob` package registers, for `WebBrowser-v0`. It is not imported."""
    if not (package := importlib.util.find_spec("miniwob")) or not package.origin:
        raise HostError("These tasks need the miniwob package: pip install --no-deps miniwob")
    folder = Path(package.origin).parent
    registrations = (folder / "registration.py").read_text("utf-8")
    names = re.findall(r'id="miniwob/([\w.-]+)-v\d+"', registrations)
    return tuple(
        Task(
            "",
            name=f"miniwob/{name}",
            files={**guest_files("miniwob.py"), "/srv/miniwob": folder / "html"},
            services={"miniwob": guest_server("miniwob", _PORT)},
            setup=(
                f'goal=$(browser open {_url_of(name)} eval {shlex.quote(_START)}"($AGENTENV_SEED)" '
                f'end-when {shlex.quote(_IS_OVER)}) && printf %s "$goal" >$INSTRUCTION_FILE'
            ),
            verify=f"browser eval {shlex.quote(_REWARD)} >$REWARD_FILE",
            solution=SOLUTIONS.get(name, ""),
        )
        for name in names
    )


def _url_of(name: str) -> str:
    page = f"{name.replace('.', '/')}/wrapper" if name.startswith("flight.") else f"miniwob/{name}"
    return f"http://localhost:{_PORT}/{page}.html"
