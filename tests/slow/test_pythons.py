"""The engine's tests again, on the oldest and the newest Python that a job may use."""

import pytest

from live.test_engine import *  # noqa: F403
from support import tools


@pytest.fixture(params=["python3.8", "python3.14"])
def python(request):
    return tools.conda_program(request.param, "python")
