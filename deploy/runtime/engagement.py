"""Whether a policy file's verdict covers one installation."""

from collections.abc import Iterator
from math import inf

from ...plant.equipment import EquipmentFile
from ..control.signal_spec import ActuatorInfo, SignalSpec
from ..policy_file import PolicyFile
from ..safety.site_limits import apply_site_limits
from ..safety.verdict import ActuatorLimits, Verdict

_UNBOUNDED = (-inf, inf)


def list_engagement_refusals(policy: PolicyFile, equipment: EquipmentFile) -> list[str]:
    """The reasons why `policy` may not control `equipment`; empty if it may."""
    verdict = policy.manifest.verdict
    if (problems := policy.list_problems()) or verdict is None:
        return problems
    refusals = []
    installed = apply_site_limits(policy.manifest, equipment)
    if differences := list(_list_unjudged_limits(verdict, policy.manifest, installed)):
        option = " --baseline-only" * (policy.manifest.algorithm == "baseline")
        refusals.append(
            f"the verdict does not cover the limits in {equipment.path}: {'; '.join(differences)}. "
            f"Judge them with `bumpless evaluate RUN{option} --equipment {equipment.path}`"
        )
    if verdict.contained is False and not equipment.allow_uncontained_policy:
        refusals.append(
            "in the drill, a faulty policy reached a trip limit before the guard could stop it. Train again "
            "with a remedy that the report proposes or, if the equipment is safe there, "
            f"set `allow_uncontained_policy: true` in {equipment.path}"
        )
    return refusals


def record_site_limits(verdict: Verdict, trained: SignalSpec, judged: SignalSpec) -> Verdict:
    """`verdict` with those limits of `judged` that differ from the `trained` ones."""
    actuators = {
        name: _get_actuator_limits(actuator)
        for name, actuator in judged.actuators.items()
        if actuator != trained.actuators[name]
    }
    limits = {name: limit for name, limit in judged.limits.items() if limit != trained.limits.get(name)}
    return verdict.model_copy(update={"actuators": actuators, "limits": limits})


def _get_actuator_limits(actuator: ActuatorInfo) -> ActuatorLimits:
    return ActuatorLimits(range=actuator.range, max_rate=actuator.max_rate)


def _list_unjudged_limits(verdict: Verdict, trained: SignalSpec, installed: SignalSpec) -> Iterator[str]:
    for name, actuator in installed.actuators.items():
        judged_limits = verdict.actuators.get(name) or _get_actuator_limits(trained.actuators[name])
        for key, judged in judged_limits:
            if (value := getattr(actuator, key)) != judged:
                yield f"{name}.{key} is {_format_limit(value)}, judged at {_format_limit(judged)}"
    judged_signals = trained.limits | verdict.limits
    for name in judged_signals | installed.limits:
        for key in ("operate", "trip"):
            value, judged = (
                getattr(limits.get(name), key, None) for limits in (installed.limits, judged_signals)
            )
            (low, high), (judged_low, judged_high) = value or _UNBOUNDED, judged or _UNBOUNDED
            # Without recorded extremes, a tighter limit passes: it only makes the guard intervene sooner.
            minimum, maximum = verdict.extremes.get(name, (inf, -inf))
            difference = f"{name}.{key} is {_format_limit(value)}"
            if low < judged_low or high > judged_high:
                yield f"{difference}, judged at {_format_limit(judged)}"
            elif low > max(judged_low, minimum) or high < min(judged_high, maximum):
                yield f"{difference}, and the judged episodes span {_format_limit((minimum, maximum))}"


def _format_limit(limit: float | tuple[float, float] | None) -> str:
    if isinstance(limit, tuple):
        return f"[{limit[0]:g}, {limit[1]:g}]"
    return "none" if limit is None else f"{limit:g}"
