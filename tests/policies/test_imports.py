import subprocess
import sys


def test_training_and_evaluation_do_not_import_the_slow_parts_of_scipy():
    modules = ("training.trainer", "export.onnx_exporter", "evaluation.studies", "report.html_page")
    program = "".join(f"import bumpless.policies.{name}\n" for name in modules)
    program += "import sys; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "scipy.special" in imported.stdout.split()
    assert not {"scipy.signal"} & set(imported.stdout.split())
