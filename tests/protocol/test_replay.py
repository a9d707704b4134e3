"""Whatever connections drop, each frame is heard once and in order."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.protocol.replay import Conversation, read_stamp


class End:
    def __init__(self):
        self.conversation = Conversation(b"name" * 4)
        self.said, self.heard, self.in_flight = [], [], deque()

    def say(self):
        self.said.append(b"%d" % len(self.said))
        self.in_flight.append(self.conversation.say(self.said[-1]))

    def hear(self, other):
        if other.in_flight:
            frame, *rest = other.in_flight.popleft()
            if self.conversation.hear(read_stamp(rest)):
                self.heard.append(frame)

    def reconnect(self):
        self.in_flight = deque(self.conversation.repeat())


@given(st.lists(st.tuples(st.sampled_from(["say", "say", "hear", "hear", "drop"]), st.booleans())))
def test_frames_arrive_once_and_in_order(steps):
    ends = End(), End()
    for step, side in [*steps, ("drop", True)]:
        if step == "drop":
            for end in ends:
                end.reconnect()
        else:
            ends[side].say() if step == "say" else ends[side].hear(ends[not side])
    for one, other in (ends, ends[::-1]):
        while other.in_flight:
            one.hear(other)
        assert one.heard == other.said
        other.conversation.hear(read_stamp(one.conversation.heartbeat()[1:]))
        assert len(other.conversation.repeat()) == 1  # nothing is kept but a heartbeat


def test_a_frame_that_is_no_longer_meant_keeps_its_place_but_says_nothing():
    ours, theirs = End(), End()
    for _ in range(3):
        ours.say()
    ours.in_flight = deque(ours.conversation.repeat(lambda frame: frame != b"1"))
    while ours.in_flight:
        theirs.hear(ours)
    assert theirs.heard == [b"0", b"", b"2"]
