"""What every contender is asked to do."""

import attrs

MIB = 1 << 20


@attrs.frozen
class Workload:
    """A ping-pong if the window is 1. Otherwise a window of sends, then an 8-byte acknowledgement."""

    key: str
    title: str
    size: int
    window: int

    @property
    def is_ping_pong(self) -> bool:
        return self.window == 1

    def figure(self, seconds_per_message: float) -> float:
        """Microseconds for a ping-pong, messages a second for small messages, 10**6 bytes a second for large."""
        if self.is_ping_pong:
            return seconds_per_message * 1e6
        return (self.size / 1e6 if self.size >= MIB else 1) / seconds_per_message


WORKLOADS = (
    Workload("latency_us", "8 B latency, us", size=8, window=1),
    Workload("rate_msg_s", "8 B rate, msg/s", size=8, window=64),
    Workload("bw_1MiB_MB_s", "1 MiB, MB/s", size=MIB, window=16),
    Workload("bw_16MiB_MB_s", "16 MiB, MB/s", size=16 * MIB, window=4),
)
