"""Stands for a model's server: it streams server-sent events to every caller, for ever.

Its argument is the events a second. It prints its port, and then answers each line of its input
with its counts of calls, of distinct episode ids, and of events sent.
"""

import asyncio
import re
import socket
import sys

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = b'data: {"choices": [{"index": 0, "delta": {"content": " token"}}]}\n\n'
CHUNK = b"%x\r\n%b\r\n" % (len(EVENT), EVENT)
TURNS = 20  # Callers take turns, since real ones are not in step.


async def main(rate):
    writers, episodes, sent = [], set(), 0

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        episodes.update(re.findall(rb"Agentenv-Episode: (.*)", head))
        writer.write(HEAD)
        writers.append(writer)

    def report():
        if not sys.stdin.readline():
            sys.exit()
        print(len(writers), len(episodes), sent, flush=True)

    listener = socket.create_server(("127.0.0.1", 0))
    await asyncio.start_server(serve, sock=listener, backlog=1024)
    print(listener.getsockname()[1], flush=True)
    (loop := asyncio.get_running_loop()).add_reader(sys.stdin, report)
    due = loop.time()
    while rate:
        for turn in range(TURNS):
            for writer in writers[turn::TURNS]:
                if not writer.is_closing():
                    writer.write(CHUNK)
                    sent += 1
            due = max(due + 1 / rate / TURNS, loop.time() - 1 / rate)
            await asyncio.sleep(due - loop.time())
    await loop.create_future()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1])))
