"""The policy's network as a function of its weights, for NumPy, JAX and torch. Actions are in [-1, 1]."""

from collections.abc import Mapping
from dataclasses import dataclass

from .array_backend import NUMPY, Array, ArrayBackend

# A combination's score falls by this for each level step between it and the baseline's choice.
_BASELINE_DISTANCE_PENALTY = 2.0


@dataclass(frozen=True)
class Network:
    """Two hidden layers, and a linear path for the fine proportional action that a settled plant needs."""

    weights: Mapping[str, Array]  # By their keys in a checkpoint.
    backend: ArrayBackend = NUMPY

    def __call__(self, features: Array) -> Array:
        return self.backend.clip(self.compute_action(features), -1.0, 1.0)

    def compute_action(self, observation: Array) -> Array:
        """Before clipping."""
        return self.compute_output(self.select_features(observation))

    def select_features(self, observation: Array) -> Array:
        """Drops the columns that only the critic may see."""
        count = self.weights["first.weight"].shape[1]
        return observation if observation.shape[-1] == count else observation[..., :count]

    def compute_output(self, features: Array) -> Array:
        # h = relu(W2 relu(W1 f + b1) + b2),  output = gain * (W3 [h, f] + b3)
        relu = self.backend.relu
        hidden = relu(self._apply_layer("second", relu(self._apply_layer("first", features))))
        return self.weights["gain"] * self._apply_layer("last", self.backend.join_columns([hidden, features]))

    def _apply_layer(self, name: str, inputs: Array) -> Array:
        return self.backend.apply_linear(inputs, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])


class RecurrentNetwork(Network):
    """Its features end with its state, and its action is followed by the next state."""

    def compute_action(self, observation: Array) -> Array:
        features, join = self.select_features(observation), self.backend.join_columns
        size = self.weights["cell.bias"].shape[0] // 2
        state = self.update_state(features[..., -size:], self._apply_layer("cell", features))
        return join([self.compute_output(join([features[..., :-size], state])), state])

    def update_state(self, state: Array, cell_output: Array) -> Array:
        """A gated average of values in [-1, 1], so the state stays bounded however long a plant runs."""
        gate, candidate = self.backend.split_columns(cell_output, (state.shape[-1],) * 2)
        return state + self.backend.sigmoid(gate) * (self.backend.xp.tanh(candidate) - state)


class DiscreteNetwork(Network):
    """Scores every combination of the actuators' levels. Its last features are the baseline's choice."""

    def compute_scores(self, observation: Array) -> Array:
        features, choices = self.select_features(observation), self.weights["choices"]
        distances = abs(features[..., None, -choices.shape[1] :] - choices) @ self.weights["_steps"]
        return self.compute_output(features) - _BASELINE_DISTANCE_PENALTY * distances

    def compute_action(self, observation: Array) -> Array:
        scores = self.compute_scores(observation)
        # The difference carries a NaN score into the action, where the guard detects it.
        return self.weights["choices"][scores.argmax(-1)] + (scores[..., :1] - scores[..., :1])
