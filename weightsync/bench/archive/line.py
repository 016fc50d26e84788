"""A long way to this host's own loopback, in a network namespace. Many kernels lack netem, so it is a TUN device.

Packets for `FAR` are held, and come back with their two addresses exchanged, which changes no checksum. So a server on
127.0.0.1 is also at `FAR`, and the kernel's TCP sees a real round trip: handshakes, slow start and windows.
"""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from weightsync.bench.errors import BenchError
from weightsync.bench.hosts import Host

FAR = "127.0.0.2"

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
# IP packets after a virtio header. With it they come in segments of 64 KiB and unsummed, as they would to a NIC.
_FLAGS, _OFFLOADS, _VIRTIO_BYTES = 0x0001 | 0x1000 | 0x4000, 0x01 | 0x02, 10
_SOURCE, _DESTINATION, _END = (_VIRTIO_BYTES + offset for offset in (12, 16, 20))
_TICK_S = 0.0005


class Line:
    def __init__(self, host: Host, round_trip_s: float) -> None:
        self.nbytes = 0
        """That have passed, in both directions and with all headers."""
        self._delay_s, self._is_open = round_trip_s / 2, True
        try:
            self._fd = host.call(_open)
        except OSError as error:
            raise BenchError(f"cannot make a TUN device to delay packets: {error}; run it as root") from None
        self._thread = threading.Thread(target=self._carry, name="line", daemon=True)
        self._thread.start()
        try:
            host.run("ip", "link set lo up\naddress flush dev lo\naddress add 127.0.0.1/32 dev lo scope global\n")
            host.run("ip", f"link set far up mtu 9000 txqueuelen 10000\nroute add {FAR} dev far src 127.0.0.1\n")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        os.close(self._fd)

    def _carry(self) -> None:
        held, spare = deque[tuple[float, memoryview, int]](), list[memoryview]()
        while self._is_open:
            if held:
                time.sleep(_TICK_S)  # To wake for each packet would take a core from what is measured.
            else:
                select.select([self._fd], [], [], 0.05)
            with suppress(BlockingIOError):
                while True:
                    spare = spare or [memoryview(bytearray(_VIRTIO_BYTES + 65536))]
                    count = os.readv(self._fd, spare[-1:])
                    held.append((time.monotonic() + self._delay_s, spare.pop(), count))
            now = time.monotonic()
            while held and held[0][0] <= now:
                _, packet, count = held.popleft()
                if packet[_VIRTIO_BYTES] >> 4 == 4:
                    packet[_SOURCE:_END] = bytes(packet[_DESTINATION:_END]) + packet[_SOURCE:_DESTINATION]
                    self.nbytes += os.write(self._fd, packet[:count]) - _VIRTIO_BYTES
                spare.append(packet)


def _open() -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", b"far", _FLAGS))
        fcntl.ioctl(fd, _TUNSETOFFLOAD, _OFFLOADS)
        Path("/proc/sys/net/ipv4/conf/far/route_localnet").write_text("1")
    except OSError:
        os.close(fd)
        raise
    return fd
