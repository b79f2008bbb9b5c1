# prints TEXT COMMAND... runs the policy's code inside the policy's container.
prints() {
    local output
    read -r -d '' -n 65536 output < <(ulimit -t 10; exec untrusted --timeout 50 "${@:2}" 2>/dev/null)
    [[ $output == "$1" ]]
}
