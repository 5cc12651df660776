"""TVM's RPC tracker, asked with a deadline: its own client waits without limit."""

from __future__ import annotations

import re
import socket
import struct
from dataclasses import dataclass

from tvm.rpc import base

from ..errors import Error

_ANSWER_SECONDS = 5.0


@dataclass(frozen=True)
class Queue:
    """The workers that a tracker lists under one key."""

    host: str
    port: int
    key: str

    @staticmethod
    def parse(tracker: str, key: str) -> Queue:
        host, _, port = str(tracker).rpartition(":")
        if not (re.fullmatch(r"[\w.:\[\]%-]+", host) and port.isdecimal() and 0 < int(port) < 65536):
            raise Error(f"the tracker must be given as HOST:PORT, such as 127.0.0.1:9190, not {tracker!r}")
        if not (isinstance(key, str) and re.fullmatch(r"[\w.-]+", key, re.ASCII)):
            raise Error(f"the key must be made of letters, digits, '.', '_' and '-', not {key!r}")
        return Queue(host.strip("[]"), int(port), key)

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def free_workers(self) -> dict[str, int]:
        """How many workers are waiting for a tuner, under each key."""
        magic = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        try:
            with socket.create_connection((self.host, self.port), _ANSWER_SECONDS) as connection:
                connection.sendall(magic)
                if base.recvall(connection, len(magic)) != magic:
                    raise ValueError("something else answers there")
                base.sendjson(connection, [base.TrackerCode.SUMMARY])
                _, summary = base.recvjson(connection)
                return {key: int(queue["free"]) for key, queue in summary["queue_info"].items()}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Error(
                f"no RPC tracker answers at {self.address} ({error}); check the address, or start one with "
                f"`python -m tvm.exec.rpc_tracker --host 127.0.0.1 --port {self.port} --port-end {self.port + 1}`"
            ) from error
