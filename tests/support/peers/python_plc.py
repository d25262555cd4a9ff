"""A class for `driver: python`, with the test plant's tags."""

import threading


class Plc:
    def __init__(self, level=10.0):
        self.tags = {"Level": level, "Temperature": 40, "Ambient": 20, "PumpOut": 5, "HeaterOut": 11059}
        self.tags |= {"Counter": 0, "Granted": False}
        self.unblocked = threading.Event()

    def read(self):
        self.tags["Counter"] += 1
        return self.tags

    def write(self, values):
        if values["Pump"] == 1:
            self.unblocked.wait()
        if values["Pump"] == 2:
            raise ValueError("the pump is locked out")
        self.tags["Granted"] = values.get("Request", self.tags["Granted"])
        if self.tags["Granted"]:
            self.tags |= {"PumpOut": values["Pump"], "HeaterOut": values["Heater"]}
