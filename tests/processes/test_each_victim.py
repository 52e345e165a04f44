"""Each shard and the coordinator in turn, killed and frozen. `make test-all` runs this."""

from signal import SIGKILL, SIGSTOP

from rig import TRANSPORTS
from striking import COORDINATOR, StrikingTest


class TestEachVictim(StrikingTest):
    def test_no_bit_changes(self):
        victims = [COORDINATOR, *(("shard", rank) for rank in range(3))]
        schedules = [[(number, *victim)] for number in (SIGKILL, SIGSTOP) for victim in victims]
        self.assert_no_bit_changes(schedules, "straggler.base_ms=15", at_once=4 if "tcp" in TRANSPORTS else 1)
