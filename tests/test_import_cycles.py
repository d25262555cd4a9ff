"""No module imports itself through others. Imports inside functions count; TYPE_CHECKING imports do not."""

from graphlib import TopologicalSorter

import grimp

PACKAGES = [f"bumpless.{name}" for name in ("plant", "deploy", "sims", "policies", "api", "cli")]


def test_the_import_graph_has_no_cycle():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "bumpless.deploy.control.controller" in imports["bumpless.policies.export.onnx_exporter"]
    TopologicalSorter(imports).prepare()  # Raises CycleError, which lists the modules of a cycle.
