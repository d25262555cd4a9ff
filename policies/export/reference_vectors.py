"""Test vectors, which verify a policy file on a machine that has no simulator."""

from typing import Any

import numpy as np

from ...deploy.control.controller import Controller, ControllerStep
from ...deploy.safety.manifest import Manifest, ReferenceVectors

_VECTOR_STEPS = 16


def build_reference_vectors(
    manifest: Manifest, policy: ControllerStep, traces: dict[str, Any]
) -> ReferenceVectors:
    rows = {name: traces[name][:_VECTOR_STEPS, :1] for name in ("measured", "setpoint", "applied")}

    def compute_commands(controller: ControllerStep) -> list[list[float]]:
        memory, commands = np.zeros((1, controller.memory_size), np.float32), []
        for measured, setpoint, applied in zip(*rows.values(), strict=True):
            command, _, memory = controller(measured, setpoint, applied, np.ones((1, 1), np.float32), memory)
            commands.append(command[0].tolist())
        return commands

    inputs = {name: values[:, 0].tolist() for name, values in rows.items()}
    fallback = Controller(manifest, manifest.fallback)
    return ReferenceVectors(**inputs, policy=compute_commands(policy), fallback=compute_commands(fallback))
