import numpy as np
import pytest

from bumpless.plant.errors import InputError
from support.plant_fixtures import (
    CART,
    LAG,
    build_mechanism_scenario,
    create_plant_batch,
    load_scenario_text,
    simulate_constant_command,
)

INTEGRATOR = {
    "plant.rates.x": "u",
    "plant.states.x.start": 0,
    "actuators.u.start": 0,
    "actuators.u.range": [-10, 10],
}


def simulate_actuator(tmp_path, instrument, commands):
    plant_batch = create_plant_batch(
        load_scenario_text(tmp_path, LAG, INTEGRATOR | {"actuators.u": instrument})
    )
    return [(plant_batch.step(np.array([[command]])), plant_batch.inputs[0, 0])[1] for command in commands]


@pytest.mark.parametrize("delay", [2, 0.5])
@pytest.mark.parametrize("where", ["actuator", "sensor", "equations", "state"])
def test_a_step_arrives_exactly_its_delay_later(tmp_path, where, delay):
    changes = {
        "actuator": {"actuators.u.delay": delay},
        "sensor": {"sensors.y.delay": delay},
        "equations": {"plant.rates.x": f"delay(u, {delay})"},
        "state": {"plant.define.late": f"delay(x, {delay})", "sensors.y.reads": "late"},
    }[where]
    readings = simulate_constant_command(
        create_plant_batch(load_scenario_text(tmp_path, LAG, INTEGRATOR | changes)), 1, 4, "measured"
    )[:, 0, 0]
    assert readings == pytest.approx(np.maximum(np.arange(1, 5) - delay, 0), abs=1e-6)


@pytest.mark.parametrize("engine", ["mujoco", "pybullet"])
@pytest.mark.parametrize("key", ["actuators.u0.delay", "sensors.y0.delay"])
@pytest.mark.parametrize("periods", [2, 0.5])
def test_delays_are_as_exact_in_the_engines(tmp_path, engine, key, periods):
    pytest.importorskip(engine)
    scenario = build_mechanism_scenario(
        tmp_path, CART, ["rail.effort"], ["rail.velocity"], engine, changes={key: periods / 100}
    )
    readings = simulate_constant_command(create_plant_batch(scenario), 100, 4, "measured")[:, 0, 0]
    assert readings == pytest.approx(np.maximum(np.arange(1, 5) - periods, 0), abs=1e-6)


def test_reset_clears_the_transport_delay_buffer(tmp_path):
    plant_batch = create_plant_batch(
        load_scenario_text(tmp_path, LAG, INTEGRATOR | {"plant.rates.x": "delay(u, 3)"}), 2
    )
    simulate_constant_command(plant_batch, 1, 5)
    plant_batch.reset(np.array([True, False]))
    assert simulate_constant_command(plant_batch, 0, 3)[-1, :, 0] == pytest.approx([0, 5])


def test_a_transport_delay_longer_than_the_buffer_is_rejected(tmp_path):
    def create_delayed_batch(seconds):
        changes = {"plant.rates.x": f"delay(u, {seconds})", "stages": [{"name": "only", "step": "1 ms"}]}
        return create_plant_batch(load_scenario_text(tmp_path, LAG, INTEGRATOR | changes))

    assert simulate_constant_command(create_delayed_batch(20), 1, 22)[-1, 0, 0] == pytest.approx(2)
    with pytest.raises(InputError, match="a delay of 21 s is more than 20,000 steps of 1 ms"):
        create_delayed_batch(21)


def test_an_actuator_lag_follows_its_exponential(tmp_path):
    time = np.arange(1, 7)
    readings = simulate_constant_command(
        create_plant_batch(load_scenario_text(tmp_path, LAG, INTEGRATOR | {"actuators.u.lag": 2})), 1, 6
    )[:, 0, 0]
    assert readings == pytest.approx(time - 2 * (1 - np.exp(-time / 2)))


def test_a_sensor_lag_trails_a_ramp_by_its_time_constant(tmp_path):
    readings = simulate_constant_command(
        create_plant_batch(load_scenario_text(tmp_path, LAG, INTEGRATOR | {"sensors.y.lag": 2})),
        1,
        20,
        "measured",
    )
    assert readings[-1, 0, 0] == pytest.approx(18, abs=0.06)


def test_deadband_ignores_small_changes(tmp_path):
    assert simulate_actuator(tmp_path, {"deadband": 1}, [0.5, 1.5, 2, 1, 3]) == pytest.approx(
        [0, 1.5, 1.5, 1.5, 3]
    )


def test_stiction_slips_above_its_threshold_and_sticks_on_reversal(tmp_path):
    commands = [0.5, 1.5, 2, 1.5, 2.5, 0.5, 0.5, 0.25]
    assert simulate_actuator(tmp_path, {"stiction": 1}, commands) == pytest.approx(
        [0, 1.5, 2, 2, 2, 0.5, 0.5, 0.5]
    )


def test_backlash_offsets_the_output_on_every_reversal(tmp_path):
    assert simulate_actuator(tmp_path, {"backlash": 1}, [0.4, 2, 1.2, 0, 3]) == pytest.approx(
        [0, 1.5, 1.5, 0.5, 2.5]
    )


def test_noise_bias_and_resolution(tmp_path):
    def sample_readings(instrument):
        return simulate_constant_command(
            create_plant_batch(
                load_scenario_text(tmp_path, LAG, INTEGRATOR | {"sensors.y": instrument}), 2000
            ),
            0,
            2,
            "measured",
        )

    noisy = sample_readings({"noise": 0.1, "bias": 2})
    assert (noisy.mean(), noisy.std()) == pytest.approx((2, 0.1), rel=0.04)
    assert abs(np.corrcoef(noisy[:, :, 0])[0, 1]) < 0.08
    biased = sample_readings({"bias": [-1, 1], "resolution": 0.5})
    assert np.unique(biased).tolist() == [-1, -0.5, 0, 0.5, 1]
    assert (biased[0] == biased[1]).all()


def test_an_ideal_stage_drops_instruments_and_keeps_transport_delays(tmp_path):
    changes = {"plant.rates.x": "delay(u, 1)", "actuators.u.delay": 2, "sensors.y.noise": 1}
    changes["stages"] = [{"name": "only", "instruments": "ideal"}]
    assert simulate_constant_command(
        create_plant_batch(load_scenario_text(tmp_path, LAG, INTEGRATOR | changes)), 1, 3, "measured"
    )[:, 0, 0].tolist() == [0, 1, 2]
