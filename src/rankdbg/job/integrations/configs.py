"""OmegaConf's configurations, for `compare`. Resolvers are the job's code, so they are never run."""

from __future__ import annotations

import re
import sys
from typing import Any

from rankdbg.job.agent.host import Host
from rankdbg.job.values.viewers import Unread, Viewer, is_a

_RESOLVER = re.compile(r"\$\{.*:", re.DOTALL)


def install(host: Host) -> None:
    host.add_viewer(ConfigViewer())


class ConfigViewer(Viewer):
    def state(self, value: Any) -> dict[str, Any] | None:
        if not is_a(value, "omegaconf", "Container"):
            return None
        written = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
        content = _marked(written, is_root=value._get_parent() is None)
        has_names = type(content) is dict and set(map(type, content)) == {str}
        return content if has_names else {"content": content}


def _marked(value: Any, is_root: bool) -> Any:
    """A reference to another key is compared with that key, if all of the configuration is at hand."""
    if type(value) is dict:
        return {key: _marked(each, is_root) for key, each in value.items()}
    if type(value) is list:
        return [_marked(each, is_root) for each in value]
    if type(value) is str and "${" in value and (not is_root or _RESOLVER.search(value)):
        return Unread(repr(value), "interpolations are not resolved")
    return value
