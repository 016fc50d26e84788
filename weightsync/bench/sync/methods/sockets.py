"""The limit of TCP: blocking sockets, from the weights straight into the weights. Packing is left out of the time."""

import socket

from weightsync.bench.sync.end import End, Packed, Seat


class Trainer(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._streams = []
        for rollout in seat.peers:
            stream = socket.create_connection(("127.0.0.1", int(seat.store.get(f"{seat.rank} to {rollout}"))))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._streams.append((stream, Packed(seat.sources(rollout))))

    def prepare(self, seed: int) -> None:
        for _, packed in self._streams:
            packed.refresh()

    def run(self) -> None:
        for stream, packed in self._streams:
            for array in packed.arrays:
                stream.sendall(array.data)


class Rollout(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._streams = []
        for trainer in seat.peers:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                seat.store.set(f"{trainer} to {seat.rank}", str(listener.getsockname()[1]))
                self._streams.append((listener.accept()[0], seat.targets(trainer)))

    def run(self) -> None:
        for stream, arrays in self._streams:
            for array in arrays:
                rest = array.data.cast("B")
                while rest:
                    if not (nbytes := stream.recv_into(rest, 0, socket.MSG_WAITALL)):
                        raise ConnectionError("a trainer closed its socket")
                    rest = rest[nbytes:]
