import gc
from pathlib import Path

import pytest
import torch

import bumpless.deploy  # noqa: F401  Before any test loads ONNX Runtime, whose telemetry it turns off.

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

torch.set_num_threads(1)
gc.set_threshold(50_000)  # As the training commands do.


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs other people's models and logs in ../shared/data")
    return SHARED_DATA
