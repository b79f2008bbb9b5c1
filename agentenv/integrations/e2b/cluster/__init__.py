"""Runs the server's guests on the nodes of a Ray cluster. It needs the extra `ray`.

The server keeps all records, tokens, time-outs and stored state, and a node only its guests. All
that passes between them is Ray's calls, so a node opens no port of its own.
"""
