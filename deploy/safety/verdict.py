"""The result of acceptance, as a policy file stores it."""

from ...plant.parsing.base_model import SectionModel
from ...plant.scenario.goals import Limit


class ActuatorLimits(SectionModel):
    range: tuple[float, float]
    max_rate: float | None = None  # Units per second.


class Verdict(SectionModel):
    """The defaults describe a verdict of format 1: judged at the manifest's own limits."""

    accepted: bool
    reasons: list[str]
    cost: dict[str, float]
    episodes: int
    digest: str  # Of the graph and all the rest of the manifest.
    # The limits that were judged, where an equipment file made them differ from the manifest's.
    actuators: dict[str, ActuatorLimits] = {}
    limits: dict[str, Limit] = {}
    # Per signal: the minimum and maximum in the judged episodes. A limit outside them changes no episode.
    extremes: dict[str, tuple[float, float]] = {}
    # Whether the guard kept every injected policy fault inside the trip limits; None if not recorded.
    contained: bool | None = None
