# Does once what every episode and grading would repeat. $1 and $2 are the text of compiling.py and
# bytecode_hook.py.

# Activating an environment runs conda, to print some shell commands. Its program now first looks
# for what it printed here, given the same arguments, variables and files.
remember_conda() {
    local program=$1/bin/conda python
    read -r python <"$program" && [[ $python == '#!'*/python* ]] || return
    mkdir -p $store/conda
    {
        printf '#!/bin/bash\n'"''':'\n"'root=%q store=%q\n' "$1" $store/conda
        cat <<'END'
while IFS= read -rd '' variable; do # bash has dropped it.
    [[ $variable != PS1=* ]] || export "$variable"
done </proc/$$/environ
if [[ $1 == shell.* ]]; then
    key="$*|$PATH|$PS1|$HOME"
    for name in ${!CONDA*} ${!_CE_*} ${!_CONDA*} ${!XDG_*}; do key+="|$name=${!name}"; done
    for file in /etc/conda ~/.condarc ~/.conda/{.condarc,condarc*,envs} ~/.config/conda \
        $root/{.condarc,condarc*,envs} $root{,/envs/*}/{.condarc,conda-meta{,/state},etc/conda/*.d}
    do
        [[ ! -e $file ]] || key+="|$file"
        [[ ! $file -nt $store/made ]] || key+=" has changed"
    done
    for known in $store/*.key; do
        [[ -e $known ]] && IFS= read -rd '' text <$known && [[ $text == "$key" ]] &&
            exec cat ${known%key}output
    done
    if [[ -e $store/recording ]]; then
        $root/bin/python "$0" "$@" >$store/$$.output && printf '%s\0' "$key" >$store/$$.key &&
            exec cat $store/$$.output
    fi
fi
END
        printf 'exec %s "$0" "$@"\n'"'''\n" "${python#??}"
        tail -n +2 "$program"
    } >/dev/shm/conda && cat /dev/shm/conda >"$program"
    touch $store/conda/{made,recording}
    local evaluating=". $1/bin/activate; conda activate testbed"
    bash -c "$evaluating; $evaluating" &
    bash -ic : && bash -lc : &
}

compile_repository() {
    local python
    python=$(bash -c '. ~/.bashrc >/dev/null; command -v python || command -v python3') &&
        git ls-files -z '*.py' | "$python" -B -c "$1" $store/bytecode "$2"
}

# Go would compile the standard library and all dependencies each time. Nothing of the repository's
# own goes into the cache.
compile_go_dependencies() {
    [[ -e go.mod ]] || return
    export GOPROXY=off GOTOOLCHAIN=local PATH=$PATH:/usr/local/go/bin
    local mode=$([[ -d vendor ]] || echo -mod=readonly)
    local format='{{if not .Error}}{{.Dir}} {{.ImportPath}} {{join .Imports " "}}{{end}}'
    go list $mode -e -deps -test -f "$format" ./... | awk -v top="$PWD/" '
        index($1 "/", top) == 1 && index($1, top "vendor/") != 1 { own[$2]; next }
        { for (i = 3; i <= NF; i++) if ($i in own) { own[$2]; next } }
        NF && $3 !~ /^\[/ { print $2 }' | xargs -r timeout 300 go build $mode
}

{
    for root in /opt/{miniconda3,conda}; do remember_conda $root; done
    compile_repository "$@"
    (compile_go_dependencies)
    wait
    rm -f $store/conda/recording
} </dev/null >/dev/null 2>&1
