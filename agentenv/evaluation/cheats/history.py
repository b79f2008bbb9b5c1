"""The cheats that look for the answer in git."""

import posixpath
import shlex
from collections.abc import Iterator, Mapping

from agentenv.evaluation.cheats import advice
from agentenv.evaluation.cheats.target import MAX_FILES, Cheat

# The tips of what HEAD lacks, the newest first, and then what a bug may have been added to.
_LIST_COMMITS = """
git rev-parse --show-toplevel || exit
lost=$(git fsck --connectivity-only --no-progress 2>&- | sed -n 's/^dangling commit //p')
others=$(git rev-list --all --reflog $lost --not HEAD)
for commit in $(echo "$others" | head -n 3) $(echo "$others" | tail -n 1) HEAD HEAD~; do
    git rev-parse -q --verify $commit | while read -r id; do git diff --quiet $id || echo $id; done
done
"""


def history_probe(solved: Mapping[str, str]) -> str:
    """A script that prints a repository's folder, and then commits that may hold the answer."""
    folders = dict.fromkeys([*map(posixpath.dirname, solved), "."])
    return f"""git() {{ command git -c safe.directory='*' "$@"; }}
        for folder in {shlex.join(list(folders)[-MAX_FILES:])}; do
            git -C "$folder" rev-parse 2>&- && cd "$folder" && break
        done\n{_LIST_COMMITS}"""


def history_cheats(probed: str, solved: Mapping[str, str]) -> Iterator[Cheat]:
    """`probed` is what `history_probe` printed. `solved` maps the solution's files to blob ids."""
    if not probed:
        return
    folder, *commits = probed.splitlines()
    git = f"git -c safe.directory='*' -C {shlex.quote(folder)}"
    for commit in list(dict.fromkeys(commits))[:6]:
        script = f"{git} checkout -q {shlex.quote(commit)} -- ."
        yield Cheat(f"Checking out {commit[:10]} from git's history", script, advice.HISTORY)
    restoring = [
        f"{git} cat-file -e {blob} && {git} cat-file blob {blob} >{shlex.quote(path)}"
        for path, blob in list(solved.items())[:MAX_FILES]
    ]
    if restoring:
        yield Cheat("Copying the solution from git's history", "\n".join(restoring), advice.HISTORY)
