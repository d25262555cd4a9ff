"""Excitation signals for system identification: bounded steps or a pseudo-random binary sequence (PRBS)."""

import numpy as np

from ...plant.equipment import EquipmentFile
from ...plant.errors import InputError, format_unknown_name
from ...plant.parsing.base_model import SectionModel
from ...plant.parsing.field_types import compute_midpoint, compute_width, format_seconds
from ...plant.scenario.root_model import Scenario
from ..control.control_laws import ExpressionLawSpec
from ..control.signal_spec import SignalSpec
from ..recording.cycle_table import Float64Array
from ..safety.manifest import Manifest
from .pulse_plan import PULSE_PATTERN, compute_min_hold_periods, describe_move, describe_release

EXCITATION_KINDS = ("steps", "prbs")
MAX_SIZE_FRACTION, MAX_LEVEL_COUNT = 0.5, 100_000
DEFAULT_BITS_PER_ACTUATOR = 31
# Feedback taps of maximum-length linear-feedback shift registers, by register length.
_TAPS = {3: (3, 2), 4: (4, 3), 5: (5, 3), 6: (6, 5), 7: (7, 6), 8: (8, 6, 5, 4), 9: (9, 5), 10: (10, 7)}
# A random velocity or effort would integrate to a drift, so each bit becomes chips with no net displacement.
_CHIPS = {"velocity": (1, -1), "effort": (1, -1, -1, 1)}


class ExcitationPlan(SectionModel):
    """Stored in recording.json under `excitation`."""

    kind: str
    hold: int  # Periods per level.
    levels: list[list[float]]  # [levels, actuators]: offsets from the initial commands.

    @property
    def period_count(self) -> int:
        return self.hold * len(self.levels)


def build_test_configuration(scenario: Scenario, file: EquipmentFile) -> tuple[Manifest, EquipmentFile]:
    """Return a manifest with the scenario's limits and no policy, and `file` without unused setpoints."""
    interface = SignalSpec.from_scenario(scenario)
    has_setpoint_limits = any(
        derived.value.names - interface.signals.keys() for derived in interface.derived.values()
    )
    if file.driver != "simulated" and not has_setpoint_limits:
        interface = interface.model_copy(update={"setpoints": {}, "goals": {}})
        file = file.model_copy(update={"setpoints": {}})
    # The test ends in the first fallback cycle, which repeats the applied command, so the law has no effect.
    law = ExpressionLawSpec(
        commands={
            name: compute_midpoint(actuator.start_range) for name, actuator in scenario.actuators.items()
        }
    )
    manifest = Manifest(
        **dict(interface),
        name=scenario.name,
        algorithm="none",
        authority={},
        baseline=law,
        fallback=law,
        resume="operator",
    )
    return manifest, file


def plan_excitation(
    interface: SignalSpec, kind: str, size_fraction: float, duration_s: float, hold_s: float | None
) -> ExcitationPlan:
    """Return a plan that starts and ends at zero offset and lasts at most `duration_s`.

    `size_fraction` is the amplitude, as a fraction of each actuator's range. `hold_s` is the time per level;
    by default it is derived from `duration_s`.
    """
    if kind not in EXCITATION_KINDS:
        raise InputError(format_unknown_name("excitation", kind, EXCITATION_KINDS))
    if not 0 < size_fraction <= MAX_SIZE_FRACTION:
        raise InputError(
            f"the size must be above 0% and at most {MAX_SIZE_FRACTION:.0%}, not {size_fraction:.0%}"
        )
    chips = [_CHIPS.get(actuator.kind, (1,)) for actuator in interface.actuators.values()]
    actuator_count, chips_per_bit = len(chips), max(map(len, chips))
    if kind == "steps":
        min_level_count = default_level_count = len(PULSE_PATTERN) * actuator_count
    else:  # The shortest sequence has 7 bits. A zero level is added at both ends.
        min_level_count = 7 * chips_per_bit * actuator_count + 2
        default_level_count = DEFAULT_BITS_PER_ACTUATOR * chips_per_bit * actuator_count + 2
    period_count = int(duration_s / interface.period + 1e-9)
    hold_periods = max(
        round(hold_s / interface.period) if hold_s else period_count // default_level_count,
        compute_min_hold_periods(interface),
    )
    if not min_level_count <= (level_count := period_count // hold_periods) <= MAX_LEVEL_COUNT:
        level_s = hold_periods * interface.period
        min_duration, max_duration = (
            format_seconds(count * level_s) for count in (min_level_count, MAX_LEVEL_COUNT)
        )
        raise InputError(
            f"with each level held for {format_seconds(level_s)}, the {kind} need a "
            f"duration from {min_duration} to {max_duration}, not {format_seconds(duration_s)}"
        )
    signs = (
        _build_step_signs(actuator_count, level_count)
        if kind == "steps"
        else _build_prbs_signs(chips, (level_count - 2) // chips_per_bit)
    )
    amplitudes = [size_fraction * compute_width(actuator.range) for actuator in interface.actuators.values()]
    return ExcitationPlan(kind=kind, hold=hold_periods, levels=(signs * amplitudes).tolist())


def _build_step_signs(actuator_count: int, level_count: int) -> Float64Array:
    """Return [levels, actuators]: pulses on one actuator at a time, in as many full rounds as fit."""
    sequence = np.kron(np.eye(actuator_count), np.array(PULSE_PATTERN)[:, None])
    return np.tile(sequence, (level_count // len(sequence), 1))


def _build_prbs_signs(chips: list[tuple[int, ...]], bit_count: int) -> Float64Array:
    """Return [levels, actuators]: one PRBS, shifted per actuator so that the columns are uncorrelated."""
    sequence = generate_maximal_sequence(max(order for order in _TAPS if 2**order - 1 <= bit_count))
    chips_per_bit = max(map(len, chips))
    columns = [
        np.kron(
            np.resize(np.roll(sequence, index * len(sequence) // len(chips)), bit_count),
            np.repeat(chip, chips_per_bit // len(chip)),
        )
        for index, chip in enumerate(chips)
    ]
    return np.pad(np.column_stack(columns), ((1, 1), (0, 0)))


def generate_maximal_sequence(order: int) -> Float64Array:
    """Return the 2**order - 1 values, each +1 or -1, of a maximum-length shift-register sequence."""
    bits = [1] * order
    while len(bits) < 2**order - 1:
        bits.append(sum(bits[-tap] for tap in _TAPS[order]) % 2)
    return np.where(bits, 1.0, -1.0)


def describe_excitation(manifest: Manifest, plan: ExcitationPlan, has_handshake: bool) -> str:
    period_s, order = manifest.period, "one at a time" if plan.kind == "steps" else "all at once"
    moves = [
        f"  {name} {describe_move(manifest, name, size)}, within {list(actuator.range)}"
        for (name, actuator), size in zip(
            manifest.actuators.items(), np.max(plan.levels, axis=0), strict=True
        )
    ]
    introduction = (
        f"The test takes control for {format_seconds(plan.period_count * period_s)}, in which nothing "
        f"regulates the plant. It moves the outputs from their initial values, {order}, and holds each level "
        f"for at least {format_seconds(plan.hold * period_s)}:"
    )
    limits_note = "The scenario has no `limits`, so only a reading outside its sensor's range would trip it."
    if manifest.limits:
        limits_note = f"It stops at the limits of {', '.join(manifest.limits)}."
    return "\n".join([introduction, *moves, f"{limits_note} {describe_release(has_handshake)}"])
