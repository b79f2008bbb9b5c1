"""The command `browser VERB ARGUMENT...`, for set-ups and verifiers."""

import json
import socket
import sys

ADDRESS = "\0agentenv/browser"

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as driver:
        answer = b""
        if not driver.connect_ex(ADDRESS):
            driver.sendall(json.dumps(sys.argv[1:]).encode() + b"\n")
            answer = driver.makefile("rb").read()
    if answer.startswith(b"0"):
        sys.stdout.buffer.write(answer[1:])
    else:
        sys.stderr.buffer.write(answer[1:] or b"The browser has ended.\n")
        sys.exit(1 if answer else 126)
