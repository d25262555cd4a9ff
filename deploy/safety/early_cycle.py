"""Adjusts the memory for a sample taken less than a period after the previous cycle."""

from .link_monitor import COUNTER_MODULUS
from .supervisor import SupervisorMemory


def prepare_early_memory(memory: SupervisorMemory) -> SupervisorMemory:
    """Return `memory` adjusted so that the link's checks do not count a whole period.

    The PLC's counter need not have advanced, unless it had already stopped, and a feedback has had no
    further period in which to follow its command.
    """
    if (link := memory.link) is None:
        return memory
    counter = (link.counter - ~link.is_counter_stopped) % COUNTER_MODULUS
    return memory._replace(
        link=link._replace(counter=counter, feedback_mismatch_cycles=link.feedback_mismatch_cycles - 1)
    )
