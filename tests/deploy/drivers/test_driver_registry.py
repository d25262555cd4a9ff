"""A driver that is defined in this module and added to the registry works with no other change."""

import pkgutil

import pytest

from bumpless.api import deploy
from bumpless.deploy.drivers.driver import DeviceIdentity, Driver, create_transport
from bumpless.deploy.runtime.trip_latch import Installation
from bumpless.plant.driver_registry import DRIVERS, DriverEntry
from bumpless.plant.errors import InputError
from bumpless.plant.parsing.base_model import SectionModel
from support import deploy_fixtures as fixtures
from support.commissioning_fixtures import install_virtual_plant, save_policy
from support.loop_harness import InProcessTransport

BACKPLANE = {"driver": "Backplane", "options": {"slot": 3}, **fixtures.create_named_tags()}
TWINS_BY_SLOT = {}


class BackplaneOptions(SectionModel):
    slot: int
    retry_count: int = 0


class BackplaneDriver(Driver):
    options_model = BackplaneOptions

    def create_transport(self, state_directory):
        return InProcessTransport(TWINS_BY_SLOT.get(self.options.slot))

    def identify_device(self):
        return DeviceIdentity([f"slot {self.options.slot}"], f"slot {self.options.slot}")


@pytest.fixture(autouse=True)
def register_backplane(monkeypatch):
    monkeypatch.setitem(DRIVERS, "backplane", DriverEntry(f"{__name__}:BackplaneDriver"))


@pytest.mark.parametrize("name", DRIVERS)
def test_entry_names_a_concrete_driver(name):
    driver_class = pkgutil.resolve_name(DRIVERS[name].driver_class)
    assert issubclass(driver_class, Driver)
    assert not driver_class.__abstractmethods__


def test_registered_driver_engages_a_policy(monkeypatch, tmp_path):
    file = fixtures.write_equipment_file(tmp_path, base=BACKPLANE)
    plant = install_virtual_plant(monkeypatch, file)
    monkeypatch.setattr("bumpless.api.connection.create_transport", create_transport)  # Undo the fixture's.
    monkeypatch.setitem(TWINS_BY_SLOT, 3, plant.twin)
    result = deploy(save_policy(tmp_path / "policy.onnx"), file.path, engage=True, duration=3)
    assert (result["ok"], result["engaged"]) == (True, True)
    assert len(set(plant.log.list_commands())) > 2
    assert "/backplane-" in result["recording"]


@pytest.mark.parametrize(
    ("changes", "is_same"), [({"options.retry_count": 2}, True), ({"options.slot": 4}, False)]
)
def test_lock_follows_the_identity_that_the_driver_reports(state_dir, changes, is_same):
    first, second = (
        Installation(fixtures.create_equipment_file(edit, BACKPLANE), state_dir, print)
        for edit in ({}, changes)
    )
    assert first.acquire_outputs()
    assert (second.acquire_outputs(), first.directory == second.directory) == (not is_same, is_same)
    first.close()
    second.close()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options.slot": None}, "options.slot: is required"),
        ({"options.slots": 1}, "options.slots: unknown key .*did you mean 'slot'"),
        ({"port": 502}, "port: does not belong to `driver: backplane`"),
        ({"driver": "backplan"}, "did you mean 'backplane'"),
        ({"sensors.level": None, "sensors.level.coil": 1}, "coil does not belong to `driver: backplane`"),
    ],
)
def test_invalid_file_is_reported_with_its_line(tmp_path, changes, message):
    policy = save_policy(tmp_path / "policy.onnx")
    with pytest.raises(InputError, match=rf"equipment\.yaml:\d+: .*{message}"):
        deploy(policy, fixtures.write_equipment_file(tmp_path, changes, BACKPLANE), duration=1)


def test_simulated_driver_has_no_transport(tmp_path):
    with pytest.raises(InputError, match="has no tags"):
        create_transport(fixtures.create_equipment_file(base={"driver": "simulated"}), tmp_path)
