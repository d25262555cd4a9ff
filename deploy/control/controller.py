"""The controller's pure step function: a classical law plus a bounded residual from a network.

    (measured, setpoint, applied, authority, memory) -> (command, baseline, next_memory)

For actuators with levels, the network's level replaces the law's, and both respect the dwell times.
NumPy runs it in training and as the fallback; torch traces the same code into the policy file.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...plant.parsing.base_model import SectionModel
from .array_backend import NUMPY, Array, ArrayBackend
from .control_laws import LawSpec, TunedLawSpec, build_law
from .dwell_time import DwellTimer, DwellWindow
from .features import FeatureExtractor, FeatureSpec
from .law_protocol import LawInputs
from .limiter import Limiter
from .signal_spec import SignalSpec
from .signals import SignalCalculator

HANDOVER_PERIODS = 4
FEATURE_LIMIT = 8.0


class ControllerStep(Protocol):
    """The step function over float32 [batch, n] arrays. `Controller` and `PolicyFile` implement it."""

    memory_size: int

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]: ...


class ResidualPolicySpec(SectionModel):
    authority: list[float]  # Per actuator, as a fraction of the range's width. 1 replaces the baseline.
    features: FeatureSpec
    mean: list[float] = []
    scale: list[float] = []
    # Hidden-state size; 0 if feedforward. The network's last `state` inputs hold the hidden state, and its
    # last `state` outputs the next one, in [-1, 1].
    state: int = 0


class Observation(NamedTuple):
    """The intermediate values of a step, which `compute_observation` passes to `apply_action`."""

    features: Array
    baseline: Array
    unclipped_command: Array
    handover: Array  # Progress of the bumpless transfer, from 0 (standby) to 1.
    offset: Array  # `applied` minus the law's command in standby. It fades out during the handover.
    filter_memories: list[Array]
    dwell_window: DwellWindow | None


class Controller:
    """Without `residual_policy` it is the classical law alone. The initial memory is all zeros.

    The memory's columns are: handover, started, offset, previous unclipped command, the memories of the law,
    the dwell timer and the features, and the network's hidden state.
    """

    def __init__(
        self,
        signal_spec: SignalSpec,
        law: LawSpec | Sequence[TunedLawSpec],
        residual_policy: ResidualPolicySpec | None = None,
        network: Callable[[Array], Array] | None = None,
        backend: ArrayBackend = NUMPY,
    ) -> None:
        self._backend = backend
        self.network = network
        self._signals = SignalCalculator(signal_spec, backend)
        self._law = build_law(law, self._signals)
        low, high = np.array([actuator.range for actuator in signal_spec.actuators.values()]).T
        self._low, self._high = backend.make_constant(low), backend.make_constant(high)
        self._zero, self._one = backend.make_constant(0.0), backend.make_constant(1.0)
        self._dwell = DwellTimer(signal_spec, backend) if signal_spec.switched else None
        self._round_to_valid = Limiter(signal_spec, backend).round_to_valid
        self._handover_step = 1.0 if self._dwell else 1 / HANDOVER_PERIODS  # Levels cannot be blended.
        self._hidden_size = residual_policy.state if residual_policy else 0
        self.features = FeatureExtractor(residual_policy.features, self._signals) if residual_policy else None
        if residual_policy:
            authority = np.array(residual_policy.authority)
            self._has_full_authority = bool((authority == 1).any())
            self._full_authority_mask = backend.make_constant(authority == 1)
            self._max_residual = backend.make_constant(
                np.where(authority == 1, 0.0, authority * (high - low))
            )
            self._mean = backend.make_constant(residual_policy.mean or 0.0)
            self._inverse_scale = backend.make_constant(1 / np.array(residual_policy.scale or 1.0))
            self._feature_limit = FEATURE_LIMIT if residual_policy.scale else np.inf
        sizes = (part.memory_size if part else 0 for part in (self._law, self._dwell, self.features))
        self._memory_layout = (1, 1, len(low), len(low), *sizes, self._hidden_size)
        self.memory_size = sum(self._memory_layout)
        # Network inputs: the features; with levels, the dwell timers and the law's level; the hidden state.
        self.network_input_size = (
            self.features.size + 3 * len(low) * bool(self._dwell) + self._hidden_size if self.features else 0
        )

    def __call__(
        self, measured: Array, setpoint: Array, applied: Array, authority: Array, memory: Array
    ) -> tuple[Array, Array, Array]:
        observation = self.compute_observation(measured, setpoint, applied, memory)
        action = self.network(observation.features) if self.network else None
        command, memory = self.apply_action(observation, action, authority)
        return command, observation.baseline, memory

    @staticmethod
    def restart_handover(memory: Array, plant_selection: Array = ...) -> None:
        """Reset the handover in place, so that the next command equals `applied`. Filter states are kept."""
        memory[plant_selection, :1] = 0

    def compute_observation(
        self, measured: Array, setpoint: Array, applied: Array, memory: Array
    ) -> Observation:
        backend, signals = self._backend, self._signals
        (
            handover,
            started,
            offset,
            previous_command,
            law_memory,
            dwell_memory,
            feature_memory,
            hidden_state,
        ) = self._backend.split_columns(memory, self._memory_layout)
        signal_values = signals.compute_signals(measured, setpoint)
        error = signals.compute_errors(signals.compute_goal_values(signal_values), setpoint)
        # Fast path: most steps follow a completed handover.
        is_handover_complete = self._backend.is_known_true(handover == self._one)
        saturation_error, is_first_step = applied - previous_command, None
        if not is_handover_complete:
            # In standby, `offset` is the anti-windup input, so that the law tracks the applied command.
            is_standby = handover == self._zero
            saturation_error = backend.where(is_standby, offset, saturation_error)
            is_first_step = None if backend.is_known_true(started != self._zero) else started == self._zero
        inputs = LawInputs(signal_values, setpoint, error, applied, saturation_error, is_first_step)
        unclipped, law_memory = self._law.step(inputs, law_memory)
        window, dwell_features = None, []
        if self._dwell:
            window, dwell_memory = self._dwell.step(self._round_to_valid(applied), dwell_memory)
        if not is_handover_complete:
            offset = backend.where(is_standby, applied - unclipped, offset)
            unclipped = backend.where(is_standby, applied, unclipped + (1 - handover) * offset)
        baseline = self._limit_command(unclipped, window)
        if not self.features:
            return Observation(
                None, baseline, unclipped, handover, offset, [law_memory, dwell_memory], window
            )
        features, feature_memory = self.features.step(inputs, baseline, feature_memory)
        if window:
            dwell_features = [
                window.elapsed_periods,
                2 * (baseline - self._low) / (self._high - self._low) - 1,
            ]
        if dwell_features or self._hidden_size:
            features = self._backend.join_columns([features, *dwell_features, hidden_state])
        features = backend.clip(
            (features - self._mean) * self._inverse_scale, -self._feature_limit, self._feature_limit
        )
        filter_memories = [law_memory, dwell_memory, feature_memory]
        return Observation(features, baseline, unclipped, handover, offset, filter_memories, window)

    def apply_action(
        self, observation: Observation, action: Array | None, authority: Array
    ) -> tuple[Array, Array]:
        """Complete the step with `action` in [-1, 1]. Return the command and the next memory."""
        backend = self._backend
        _, baseline, unclipped, handover, offset, filter_memories, window = observation
        command = baseline
        if action is not None:
            if self._hidden_size:
                action, hidden_state = backend.split_columns(action, (baseline.shape[-1], self._hidden_size))
                filter_memories = [*filter_memories, hidden_state]
            residual_weight = backend.xp.clip(authority, 0.0, 1.0) * handover
            command = baseline + residual_weight * self._max_residual * action
            if self._has_full_authority:
                # Convex combinations, so that a saturated action gives the end of the range exactly.
                range_fraction, weight = (action + 1) / 2, residual_weight * self._full_authority_mask
                network_command = (1 - range_fraction) * self._low + range_fraction * self._high
                command = (1 - weight) * command + weight * network_command
            unclipped = unclipped + (command - baseline)
            command = self._limit_command(command, window)
        handover = backend.xp.minimum(handover + self._handover_step, self._one)
        return command, backend.join_columns([handover, handover, offset, unclipped, *filter_memories])

    def _limit_command(self, command: Array, window: DwellWindow | None) -> Array:
        command = self._round_to_valid(command)
        return self._backend.clip(command, window.low, window.high) if window else command
