"""Docker's attached stream is split the same way however the network cuts it."""

import struct
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from flowcage.sandbox.docker.attach import Demultiplexer
from tests.support.strategies import seeded

cuts = st.lists(st.integers(0, 200))


def split(stream, cuts):
    """Each byte of the payloads, with its channel."""
    splitter = Demultiplexer()
    chunks = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    return [(channel, byte) for chunk in chunks for channel, piece in splitter.feed(chunk) for byte in piece]


@seeded
@given(st.lists(st.tuples(st.integers(1, 2), st.binary(max_size=30))), cuts)
def test_every_byte_reaches_its_channel_in_order(sent, cuts):
    stream = b"".join(struct.pack(">B3xI", channel, len(payload)) + payload for channel, payload in sent)
    assert split(stream, cuts) == [(channel, byte) for channel, payload in sent for byte in payload]


@seeded
@given(st.binary(max_size=200), cuts)
def test_garbage_is_split_the_same_way_too(stream, cuts):
    assert split(stream, cuts) == split(stream, [])
