"""A snapshot as it travels between the server and a node, on both backends and with no Ray."""

import os
import pickle

import pytest

import agentenv
from agentenv.integrations.e2b.cluster.snapshots import IncomingSnapshot, outline_of, parts_of


@pytest.mark.heavy_when_emulated
def test_a_snapshot_arrives_whole_and_without_its_holes(box):
    box.write("/data", data := os.urandom(5 << 20))
    box.run("word=kept")
    outline = outline_of(snapshot := box.snapshot())
    incoming, sent = IncomingSnapshot(pickle.loads(pickle.dumps(outline))), 0
    for part in parts_of(snapshot):
        incoming.write(part)
        sent += sum(len(piece) for _, _, piece in part)
    assert len(data) < sent < outline.spec.mem_size_mib << 20
    with agentenv.Sandbox(snapshot=incoming.snapshot) as clone:
        assert (clone.read("/data"), clone.run("echo $word").output) == (data, "kept\n")
