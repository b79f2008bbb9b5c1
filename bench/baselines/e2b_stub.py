"""A server that does nothing: it gives E2B's SDK fixed answers to create, run and kill."""

import asyncio
import json
import socket
import struct


def _response(status, kind, body):
    head = f"HTTP/1.1 {status} \r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def _frame(message, flags=0):
    return struct.pack(">BI", flags, len(text := json.dumps(message).encode())) + text


SANDBOX = {"templateID": "base", "sandboxID": "a", "clientID": "a", "envdVersion": "0.6.4"}
EVENTS = [{"start": {"pid": 1}}, {"data": {"stdout": "eAo="}}, {"end": {"exited": True}}]
STREAM = b"".join(_frame({"event": event}) for event in EVENTS) + _frame({}, 2)
ANSWERS = {
    b"POST /v2": _response(201, "application/json", json.dumps(SANDBOX).encode()),
    b"POST /pr": _response(200, "application/connect+json", STREAM),
    b"DELETE /": _response(204, "text/plain", b""),
}


async def answer(reader, writer):
    while head := await reader.readline():
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"transfer-encoding" in headers:
            await reader.readuntil(b"0\r\n\r\n")
        elif length := headers.partition(b"content-length:")[2].partition(b"\r")[0]:
            await reader.readexactly(int(length))
        writer.write(ANSWERS[head[:8]])


async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    server = await asyncio.start_server(answer, sock=listener)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(json.dumps({"url": url, "api_key": "e2b_0"}), flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
