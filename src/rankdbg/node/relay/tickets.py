"""What a node needs in order to join a job, and how it dials with that."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from typing import TypedDict

from rankdbg import __version__
from rankdbg.common.protocol.relay import Admission, Greeting
from rankdbg.common.system.link import Link
from rankdbg.errors import RankdbgError, UsageError

_FORMAT = 1
_DIAL_SECONDS = 4.0
_SECONDS_BETWEEN_ADDRESSES = 0.25
_SIOCGIFADDR = 0x8915

DialedLink = Link[Admission, Greeting]  # until the node is admitted


class Ticket(TypedDict):
    format: int
    host: str
    addresses: list[str]
    port: int
    certificate: str  # the only one that a node trusts
    secret: str


class UnreachableError(RankdbgError):
    """It may work later."""

    def __init__(self, cause: str, is_refused: bool = False) -> None:
        super().__init__(cause)
        self.is_refused = is_refused


def issue(address: str, port: int, certificate: str) -> Ticket:
    host = socket.gethostname()
    addresses = [address] if address else [*_own_addresses(), host]
    secret = os.urandom(32).hex()
    return Ticket(
        format=_FORMAT, host=host, addresses=addresses, port=port, certificate=certificate, secret=secret
    )


def _own_addresses() -> list[str]:
    import fcntl

    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            if not name.startswith(("lo", "docker", "podman", "virbr")):  # these mean another host over there
                with contextlib.suppress(OSError):
                    ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                    found.append(socket.inet_ntoa(ifreq[20:24]))
    return found


def load(path: str) -> Ticket:
    fix = f"Start the first node with `rankdbg run --ticket {path}`. If need be, copy the file here."
    try:
        with open(path, "rb") as file:
            ticket: Ticket = json.loads(file.read(1 << 16))
    except OSError as error:
        raise UsageError(f"Cannot read the ticket {path}: {error.strerror}.", fix) from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a ticket.", fix) from None
    kinds = {"format": int, "host": str, "addresses": list, "port": int, "certificate": str, "secret": str}
    if not isinstance(ticket, dict) or not all(
        isinstance(ticket.get(key), kind) for key, kind in kinds.items()
    ):
        raise UsageError(f"{path} is not a ticket.", fix)
    return ticket


async def dial(ticket: Ticket) -> DialedLink:
    """Tries each address, a moment apart, and takes the first that shows the job's certificate."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    try:
        context.load_verify_locations(cadata=ticket["certificate"])
    except (ssl.SSLError, ValueError, TypeError):
        raise RankdbgError("The ticket's certificate is damaged.", "Copy the file again.") from None

    async def attempt(place: int, address: str) -> DialedLink:
        await asyncio.sleep(place * _SECONDS_BETWEEN_ADDRESSES)
        opening = asyncio.open_connection(str(address), ticket["port"], ssl=context)
        return Link(*await asyncio.wait_for(opening, _DIAL_SECONDS))

    addresses = ["127.0.0.1"] * (ticket["host"] == socket.gethostname()) + ticket["addresses"]
    attempts = [asyncio.ensure_future(attempt(*each)) for each in enumerate(addresses)]
    errors: list[Exception] = []
    try:
        for outcome in asyncio.as_completed(attempts):
            try:
                return await outcome
            except (OSError, ValueError, OverflowError, asyncio.TimeoutError) as error:
                errors.append(error)
    finally:
        for each in attempts:
            each.cancel()
    where = f"{ticket['host']} (port {ticket['port']})"
    if any(isinstance(error, ssl.SSLError) for error in errors):
        raise UnreachableError(
            f"What answers on {where} is not this job: the ticket may be an old one.", True
        )
    if any(isinstance(error, ConnectionRefusedError) for error in errors):
        raise UnreachableError(
            f"{where} refuses the connection: the job has ended, or a firewall rejects it.", True
        )
    raise UnreachableError(f"{where} does not answer: there is no route to it, or a firewall is in the way.")


async def greet(link: DialedLink, name: str, host: str, secret: str, peer: str) -> Admission:
    link.send({"node": name, "host": host, "secret": secret, "version": __version__})
    link.keep_alive()
    answer = await link.receive()
    if answer is None:
        raise UnreachableError(f"{peer} hung up.")
    if "refusal" in answer:
        raise RankdbgError(f"{peer} refuses this node: {answer['refusal']}")
    return answer
