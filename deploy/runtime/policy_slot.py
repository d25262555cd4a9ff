"""The running policy, and the one that a pending swap will replace it with."""

from typing import NamedTuple

from ..control.controller import ControllerStep
from ..safety.link_monitor import WiringSpec
from ..safety.manifest import Manifest
from ..safety.supervisor import Supervisor
from ..worker_threads import TimedPolicy


class SupervisedPolicy(NamedTuple):
    supervisor: Supervisor
    policy: TimedPolicy
    number: int  # 0 for the initial policy; otherwise the number of the swap that installed it.


def build_supervised_policy(
    manifest: Manifest, step: ControllerStep, wiring: WiringSpec, number: int
) -> SupervisedPolicy:
    """The policy has no timeout yet, since its first calls are slow."""
    policy = TimedPolicy(step, None)
    return SupervisedPolicy(Supervisor(manifest, policy, wiring), policy, number)


class PolicySlot:
    """Callers hold the loop's lock."""

    def __init__(self, running: SupervisedPolicy) -> None:
        self.running = running
        self.pending: SupervisedPolicy | None = None
        self.previous_number: int | None = None

    @property
    def requested(self) -> SupervisedPolicy:
        """The policy of the next cycle."""
        return self.pending or self.running

    def set_pending(self, successor: SupervisedPolicy | None) -> None:
        if self.pending:
            self.pending.policy.close()
        self.pending = successor

    def apply_swap(self) -> bool:
        """Run the pending policy from now on. Return whether there was one."""
        if not self.pending:
            return False
        previous, self.running, self.pending = self.running, self.pending, None
        self.previous_number, self.running.policy.timeout_s = previous.number, previous.policy.timeout_s
        previous.policy.close()
        return True
