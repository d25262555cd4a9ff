"""The commands that do not train, in one checkout and on the inputs of one scale."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import scalable_inputs as inputs

REPLAY_CYCLE_COUNT = 2000


class CommandSuite:
    """Each `measure_COMMAND` returns a `ProcessUsage`. The compilation cache is empty at first."""

    def __init__(self, checkout, directory, scale):
        self.checkout, self._directory, self._scale = checkout, directory, scale
        directory.mkdir()
        self.clear_cache()
        with socket.create_server(("127.0.0.1", 0)) as server:
            port, scenario = server.getsockname()[1], inputs.build_scenario(scale)
        self.scenario_path = inputs.write_yaml(directory / "scenario.yaml", scenario)
        equipment = inputs.write_yaml(
            directory / "modbus.yaml", inputs.build_modbus_equipment(scenario, port)
        )
        self._equipment_option = f"--equipment={equipment}"
        self._site_options = (self._equipment_option, f"--state-dir={directory}", "--speed=5")

    def clear_cache(self):
        self._cache_directory = tempfile.mkdtemp(dir=self._directory)

    @cached_property
    def run_directory(self):
        """With a policy that this checkout has trained and exported."""
        self._run_command("train", self.scenario_path, "--out", "run")
        self._export_usage = self._run_command("export", "run")
        return self._directory / "run"

    @cached_property
    def _log_path(self):
        return inputs.write_log(self._directory / "log.csv", self._scale)

    def measure_new(self):
        (self._directory / "chain.urdf").write_text(inputs.build_urdf(self._scale))
        return self._run_command("new", "new", "--model", "chain.urdf")

    def measure_check(self):
        return self._run_command("check", self.scenario_path)

    def measure_fit(self):
        scenario_path = inputs.write_yaml(self._directory / "lag.yaml", inputs.FIT_SCENARIO)
        with tempfile.TemporaryDirectory() as output_directory:
            return self._run_command(
                "fit", scenario_path, self._log_path, "--out", f"{output_directory}/fit.yaml"
            )

    def measure_plc(self):
        return self._run_command("plc", self.scenario_path, self._equipment_option, "--out", "plc")

    def measure_twin(self):
        return self._run_command("twin", self.scenario_path, *self._site_options[:2], "--duration", "1")

    def measure_export(self):
        return self.run_directory and self._export_usage

    def measure_evaluate(self):
        return self._run_command("evaluate", self.run_directory)

    def measure_bench(self):
        return self._run_command("bench", self.run_directory, "--device", "cpu", "--seconds", "0.3")

    def measure_deploy(self):
        """Twenty cycles over Modbus, and the shadow summary."""
        return self._measure_on_twin("deploy", self.run_directory, "--duration", "20")

    def measure_wiring(self):
        """Up to the prompt before the command pulses."""
        return self._measure_on_twin("wiring", self.run_directory)

    def measure_replay(self, cycle_count=REPLAY_CYCLE_COUNT):
        equipment = inputs.write_yaml(self._directory / "simulated.yaml", {"driver": "simulated"})
        recordings = Path(tempfile.mkdtemp(dir=self._directory))
        options = ("--equipment", equipment, "--duration", str(cycle_count), "--record", recordings)
        self._run_command("deploy", self.run_directory, *options)
        return self._run_command("replay", *recordings.iterdir())

    def _measure_on_twin(self, *arguments):
        with self._serve_twin():
            return self._run_command(*arguments, *self._site_options, is_pinned=False)

    @contextmanager
    def _serve_twin(self):
        command = [*self.checkout.command, "twin", self.scenario_path, *self._site_options]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            command, env=self.checkout.build_environment(self._cache_directory), **pipes
        ) as twin:
            try:
                twin.stdout.readline()  # It prints its first line when it accepts connections.
                yield
            finally:
                twin.kill()

    def _run_command(self, *arguments, **options):
        return self.checkout.measure_command(
            *arguments, cache_directory=self._cache_directory, cwd=self._directory, **options
        )
