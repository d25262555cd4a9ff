"""The edge runtime: control laws, guard, supervisor, loop and drivers."""

import os

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
