"""Every error that we raise on purpose. They are defined in `ps_core`, for the server too."""

from ps_core.errors import *  # noqa: F403
