"""Joins stdin and stdout to a Unix socket on this host, so that ssh or srun can carry a link."""

from __future__ import annotations

import os
import socket

from rankdbg.common.protocol.framing import encode
from rankdbg.common.system import pump
from rankdbg.common.system.processes import peer_of
from rankdbg.common.system.titles import set_title


def main(address: str, role: str = "", end_file: str = "") -> None:
    """`end_file` is what a relay leaves if the job ends while the hub is away."""
    set_title("bridge", "carries a link to a job")
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect("\0" + address[1:] if address.startswith("@") else address)
    except OSError:
        if os.path.isfile(end_file):
            with open(end_file, "rb") as file:
                os.write(1, file.read())
            os.unlink(end_file)
        elif end_file:
            os.write(1, encode({"type": "gone"}))
        return
    if peer_of(peer)[1] == os.geteuid():
        if role:
            peer.sendall(encode({"type": role}))
        pump.join_stdio(peer).join()
