# Functions that take the answer out of the repository in the working directory.

store=/var/cache/agentenv

git() { command git -c safe.directory="$PWD" -c gc.auto=0 -c core.hooksPath=/dev/null "$@"; }
git rev-parse HEAD >/dev/null
git update-index -q --refresh || true # Or a reset would write every file.

# SWE-bench's images commit their set-up on top of the base.
go_to() {
    local base
    base=$(git rev-parse -q --verify "$1^{commit}") || return 0
    [[ $(git rev-parse HEAD) == "$base" || $(git log -1 --format='%P %s') == "$base SWE-bench" ]] ||
        git reset -q --hard "$base"
}

# Only the objects that its refs and its index lead to stay.
drop_other_objects() {
    local objects=$1/objects partial
    partial=$(compgen -G "$objects/pack/*.promisor") || true
    git rev-list --objects --all --indexed-objects ${partial:+--missing=allow-any} >/dev/shm/kept
    local stored=$(git count-objects -v | sed -n 's/^\(count\|in-pack\): //p' | paste -sd +)
    [[ $((stored)) != $(wc -l </dev/shm/kept) || -e $objects/info/alternates ]] || return 0
    mkdir -p "$objects.new"/{pack,info}
    local name=$(git pack-objects -q --delta-base-offset --window=0 "$objects.new/pack/pack" </dev/shm/kept)
    [[ -e $objects.new/pack/pack-$name.idx ]]
    [[ ! $partial ]] || : >"$objects.new/pack/pack-$name.promisor"
    touch -d @$(($(date +%s) - 2)) "$objects.new"/pack/*
    rm -rf "$objects"
    mv "$objects.new" "$objects"
}

# git touches the newest pack that has an object which it is about to write, as in `git add -A`,
# and an overlay then copies all of that pack. This makes it a small one.
pack_head_again() {
    (($(git count-objects -v | sed -n 's/^size-pack: //p') > 32768)) || return 0
    git rev-list --objects --no-walk HEAD |
        git pack-objects -q --window=0 "$1/objects/pack/pack" >/dev/null
}

# HEAD's history stays, with its tags, since builds take their version from those.
forget_the_future() {
    local folder=$(git rev-parse --git-dir)
    git remote | while read -r name; do git remote remove "$name"; done
    git for-each-ref --format='delete %(refname)' --no-merged HEAD |
        git update-ref --no-deref --stdin
    rm -rf "$folder"/{logs,worktrees,lost-found,refs/{remotes,replace},{ORIG,FETCH,MERGE}_HEAD}
    drop_other_objects "$folder"
    pack_head_again "$folder"
    git update-index -q --refresh || true # Otherwise each episode's git would read every file.
}

# One commit remains, of the tracked files and the given ones, as they are now.
forget_the_past() {
    { git ls-files -z; printf '%s\0' "$@"; } >/dev/shm/tracked
    cp .git/info/exclude /dev/shm/exclude 2>/dev/null || : >/dev/shm/exclude
    rm -rf .git
    git init -q
    git symbolic-ref HEAD refs/heads/main
    mkdir -p .git/info && cp /dev/shm/exclude .git/info/exclude
    git -c core.looseCompression=1 update-index --add --remove -z --stdin </dev/shm/tracked
    git -c user.name=agentenv -c user.email= commit -q --allow-empty -m 'Initial commit'
}

forget_bytecode() {
    local path name
    for path; do
        name=${path##*/}
        [[ $path != *.py ]] ||
            rm -f "${path}c" {,"$store/bytecode"}"${path%/*}/__pycache__/${name%.py}".*.pyc
    done
}
