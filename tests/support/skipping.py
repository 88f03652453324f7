"""What a test does when the machine lacks something that it needs."""

import os

import pytest


def skip_outside_ci(reason):
    """CI must have everything, so there the test fails."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
