# Helpers for the built-in tasks. They set variables and do not print, because a subshell
# would lose the generator's state.

# Not $RANDOM, whose sequence differs between versions of bash.
state=$((AGENTENV_SEED % 2147483647))

# roll NAME LOW HIGH
roll() {
    state=$(((state * 1103515245 + 12345) & 0x7fffffff))
    local mixed=$((((state ^ state >> 15) * 73244475) & 0xffffffff))
    printf -v "$1" %d $(($2 + (mixed ^ mixed >> 16) % ($3 - $2 + 1)))
}

# pick NAME CHOICE...
pick() {
    local index
    roll index 2 $#
    printf -v "$1" %s "${!index}"
}

unused=(amber basil cedar delta ember fjord grove hazel indigo juniper kelp lotus maple nectar
    olive pearl quartz raven sage thyme umber violet willow xenon yarrow zephyr acorn birch coral
    dune elm fern garnet heron iris jade kiwi larch moss nova)

# word NAME... gives each name a word that no other has.
word() {
    local target index
    for target; do
        roll index 0 $((${#unused[@]} - 1))
        printf -v "$target" %s "${unused[index]}"
        unused=("${unused[@]:0:index}" "${unused[@]:index+1}")
    done
}

# words ARRAY LOW HIGH
words() {
    local count position
    roll count "$2" "$3"
    for ((position = 0; position < count; position++)); do word "$1[$position]"; done
}

answer_is() { [[ $ANSWER =~ ^[[:space:]]*"$1"[[:space:]]*$ ]]; }

# holds FILE TEXT. A symlink or a pipe in the file's place does not count.
holds() { [[ -f $1 && ! -L $1 && $(head -c 65536 -- "$1") == "$2" ]]; }
