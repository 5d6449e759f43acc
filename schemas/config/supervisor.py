"""Config of the supervisor."""

from pydantic import PositiveFloat

from schemas.config.section import Section


class SupervisorConfig(Section):
    startup_timeout_s: PositiveFloat = 1800
    """How long a process may take to become ready."""
