"""Limits on an end of their sensor's range, which a saturating transmitter reaches but never passes."""

from ...plant.parsing.field_types import Span, compute_width
from ...plant.scenario.goals import Limit
from .manifest import Manifest

SATURATION_TOLERANCE = 1e-5  # Of the range: the rounding of a scaled tag and of float32.


def get_guarded_limit(manifest: Manifest, name: str) -> Limit:
    """Return the limit of signal `name`, with each end moved inward so that a saturated reading violates it.

    An end moves only if `operate` or the trained envelope excludes it. Otherwise a healthy plant may rest
    there, as a flow does at 0, and the limit is one-sided.
    """
    limit, sensor = manifest.limits.get(name, Limit.model_construct()), manifest.sensors.get(name)
    if sensor is None or sensor.turn:
        return limit
    tolerance = SATURATION_TOLERANCE * compute_width(sensor.range)
    minimum, maximum = sensor.range[0] + tolerance, sensor.range[1] - tolerance
    healthy_spans = [span for span in (limit.operate, manifest.envelope.get(name)) if span]
    excludes_minimum = any(low > minimum for low, _ in healthy_spans)
    excludes_maximum = any(high < maximum for _, high in healthy_spans)

    def clip_span(span: Span | None) -> Span | None:
        return span and (
            max(span[0], minimum) if excludes_minimum else span[0],
            min(span[1], maximum) if excludes_maximum else span[1],
        )

    return limit.model_copy(update={"operate": clip_span(limit.operate), "trip": clip_span(limit.trip)})
