"""Reads the files of a multipart form into one spool, so that many take no more memory than one."""

from collections.abc import AsyncIterable
from typing import IO, NamedTuple

from python_multipart.multipart import MultipartParser, parse_options_header

from agentenv.integrations.e2b.errors import ApiError

MAX_PARTS = 10_000


class Part(NamedTuple):
    """A file's name, and where in the spool its content lies."""

    name: str
    start: int
    end: int


async def read_form(content_type: str, body: AsyncIterable[bytes], spool: IO[bytes]) -> list[Part]:
    """The parts that are called "file"."""
    parts: list[Part | None] = []
    header, value, options = bytearray(), bytearray(), dict[bytes, bytes]()
    start, is_whole = 0, False

    def end_header() -> None:
        if header.lower() == b"content-disposition":
            options.update(parse_options_header(bytes(value))[1])
        del header[:], value[:]

    def end_part() -> None:
        nonlocal start
        if len(parts) == MAX_PARTS:
            raise ApiError(413, f"A form may have {MAX_PARTS} parts")
        part = Part(options.get(b"filename", b"").decode(), start, start := spool.tell())
        parts.append(part if options.get(b"name") == b"file" else None)
        options.clear()

    def end_form() -> None:
        nonlocal is_whole
        is_whole = True

    def add_content(data: bytes, first: int, end: int) -> None:
        spool.write(data[first:end])

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {
                "on_header_field": lambda data, first, end: header.extend(data[first:end]),
                "on_header_value": lambda data, first, end: value.extend(data[first:end]),
                "on_header_end": end_header,
                "on_part_data": add_content,
                "on_part_end": end_part,
                "on_end": end_form,
            },
        )
        async for chunk in body:
            parser.write(chunk)
    except ValueError as error:
        raise ApiError(400, f"The form is malformed: {error!s:.200}") from None
    if not is_whole:
        raise ApiError(400, "The form ends before its last boundary")
    return list(filter(None, parts))
