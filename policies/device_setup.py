"""The device and the thread count for learning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from ..plant.errors import InputError


def require_device(device: str) -> None:
    """Raises InputError if `device` is unusable. It never falls back to the CPU."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device '{device}': {str(error).splitlines()[0]}") from None


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """The matrices are too small to parallelize, and idle BLAS threads compete with the simulator's."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
