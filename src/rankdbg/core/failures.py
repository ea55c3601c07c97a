"""How long, and for which of them, uncaught exceptions hold the job."""

from __future__ import annotations

import re

from rankdbg.core.model import Stop

# torch has no exception class for "my peer has gone", so its text is all there is to go by.
_PEER_HAS_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError|Failed to recv"
)


def is_follow_on(stop: Stop) -> bool:
    """The rank failed only because another had."""
    return stop.fatal and _PEER_HAS_GONE.search(stop.text) is not None


class Failures:
    def __init__(self) -> None:
        self.hold_until: float | None = None
        self._is_user_away = False
        self._has_let_one_go = False

    def should_hold(self, stop: Stop, deadline: float) -> bool:
        if self._is_user_away or (self._has_let_one_go and is_follow_on(stop)):
            return False
        if self.hold_until is None:
            self.hold_until = deadline
        return True

    def on_touch(self) -> None:
        self.hold_until, self._is_user_away = None, False

    def on_hold_expired(self) -> None:
        self.hold_until, self._is_user_away = None, True

    def on_let_go(self) -> None:
        self.hold_until, self._has_let_one_go = None, True
