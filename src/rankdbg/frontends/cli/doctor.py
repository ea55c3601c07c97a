"""`rankdbg doctor` and `selftest`: the checks, for people or as JSON."""

from __future__ import annotations

import json
from itertools import groupby

from rich.console import Console
from rich.table import Table

from rankdbg.frontends.console.reply import text
from rankdbg.frontends.doctor.checks import Check

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}


def report(checks: list[Check], as_json: bool) -> int:
    if as_json:
        print(json.dumps({"checks": [check._asdict() for check in checks]}))
    else:
        _show(checks)
    return int(any(check.status == "fail" for check in checks))


def _show(checks: list[Check]) -> None:
    console = Console(highlight=False)
    for host, of_host in groupby(checks, lambda check: check.host):
        table = Table.grid(padding=(0, 2))
        for _ in range(3):
            table.add_column(overflow="fold")
        for check in of_host:
            finding = text(check.message) + text(f"\nFix: {check.fix}" if check.fix else "", "bold")
            table.add_row(text(check.status, _STYLES[check.status]), text(check.name), finding)
        console.print(text(host, "bold"), table)
