"""`plc`: generates the PLC's side of the handshake."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..plant.errors import InputError
from .deployment import load_policy

if TYPE_CHECKING:
    from ..plant.equipment import EquipmentFile
    from .result_types import PlcResult


def plc(
    source: str | Path,
    equipment: str | Path | EquipmentFile,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> PlcResult:
    """Generate the handshake's function block in Structured Text, and its tag list.

    Args:
        source: A policy file, a run directory or a scenario.
        equipment: An equipment file, or a loaded `EquipmentFile`.
        out: A directory in which to write BumplessHandshake.st and tags.csv.
        overwrite: Replace existing files whose content differs.
    """
    from ..deploy.codegen.handshake_generator import generate_function_block, generate_tag_list
    from ..deploy.control.signal_spec import SignalSpec
    from ..deploy.drivers.driver import create_driver
    from ..deploy.drivers.tag_binding import bind_tags
    from ..deploy.safety.site_limits import apply_site_limits
    from ..plant.equipment import load_equipment
    from ..plant.scenario.placeholder import load_signals

    file = load_equipment(equipment)
    if file.driver == "simulated":
        raise file.make_error(("driver",), "a simulated plant has no PLC to program")
    is_policy = Path(source).suffix == ".onnx" or (Path(source) / "policy.onnx").is_file()
    interface = apply_site_limits(
        load_policy(source).manifest if is_policy else SignalSpec.from_scenario(load_signals(source)), file
    )
    create_driver(file).check_points(bind_tags(file, interface))
    program, tags = generate_function_block(interface, file), generate_tag_list(interface, file)
    texts = {Path(out) / "BumplessHandshake.st": program, Path(out) / "tags.csv": tags} if out else {}
    for path, text in texts.items():
        if path.exists() and not overwrite and path.read_bytes() != text.encode():
            raise InputError(f"{path} exists and differs; add --overwrite to replace it")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return {"program": program, "tags": tags, "files": list(map(str, texts))}
