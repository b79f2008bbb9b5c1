"""Sidecars of the default image that run whatever they are sent."""

SERVE = ["/bin/inetd", "80", 'read -r line; eval "$line"']

# `on NAME COMMAND` prints what the command does there.
ON = 'on() ( exec 3<>/dev/tcp/$1/80 && echo "$2" >&3 && cat <&3 ); '
