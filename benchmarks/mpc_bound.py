"""Compares a run with nonlinear MPC that has the true equations, parameters, state and disturbances.

It needs `pip install do-mpc`. The MPC also has ideal instruments, so its cost is a bound that no real
controller reaches. The baseline, the policy and the MPC run the same episodes.
"""

import argparse
import warnings
from dataclasses import replace
from types import SimpleNamespace

import casadi
import numpy as np

from bumpless.deploy.control.controller import Controller
from bumpless.deploy.policy_file import PolicyFile
from bumpless.plant.parsing.field_types import compute_width
from bumpless.plant.scenario.validation import sort_definitions
from bumpless.policies.device_setup import limit_to_one_thread
from bumpless.policies.run_directory import RunDirectory
from bumpless.sims.closed_loop.plant_batch import PlantBatch
from bumpless.sims.closed_loop.rollout import LimitedController, run_episodes
from bumpless.sims.stage_resolver import resolve_stages

with warnings.catch_warnings(action="ignore"):
    import do_mpc

EPISODE_COUNT, HORIZON_PERIODS, SEED = 16, 15, 777
CASADI_BACKEND = SimpleNamespace(
    asarray=lambda value, dtype: value, float64=None, sqrt=casadi.sqrt, exp=casadi.exp
)


def compute_smooth_abs(value, radius):
    return casadi.sqrt(value**2 + radius**2)


def build_mpc(scenario, true_values: dict[str, float]):
    """The MPC reads the parameters, disturbances and setpoints from `true_values` at every step."""
    plant, period_s = scenario.plant, scenario.period
    model = do_mpc.model.Model("discrete")
    state = {name: model.set_variable("_x", name) for name in plant.states}
    previous_commands = {name: model.set_variable("_x", f"last_{name}") for name in scenario.actuators}
    moves = {name: model.set_variable("_u", name) for name in scenario.actuators}
    time_varying = {name: model.set_variable("_tvp", name) for name in true_values}

    def build_scope(values):
        scope = time_varying | {name: previous_commands[name] + moves[name] for name in moves}
        scope |= dict(zip(state, casadi.vertsplit(values), strict=True))
        for name in sort_definitions(plant.define):
            scope[name] = plant.define[name].evaluate(scope, CASADI_BACKEND)
        return scope

    def compute_rates(values):
        scope = build_scope(values)
        return casadi.vertcat(*(plant.rates[name].evaluate(scope, CASADI_BACKEND) for name in state))

    current_state = casadi.vertcat(*state.values())
    k1 = compute_rates(current_state)
    k2 = compute_rates(current_state + period_s / 2 * k1)
    k3 = compute_rates(current_state + period_s / 2 * k2)
    next_state = current_state + period_s / 6 * (
        k1 + 2 * k2 + 2 * k3 + compute_rates(current_state + period_s * k3)
    )
    for name, value in zip(state, casadi.vertsplit(next_state), strict=True):
        model.set_rhs(name, value)
    cost = 0
    for name, goal in scenario.goals.items():
        error = time_varying[f"setpoint_{name}"] - scenario.sensors[name].reads.evaluate(
            build_scope(next_state), CASADI_BACKEND
        )
        cost += goal.weight * compute_smooth_abs(error / goal.tolerance, 0.02)
    for name, actuator in scenario.actuators.items():
        model.set_rhs(f"last_{name}", previous_commands[name] + moves[name])
        cost += (
            actuator.move_cost
            / period_s
            * compute_smooth_abs(moves[name] / compute_width(actuator.range), 0.002)
        )
    model.set_expression("cost", cost)
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    mpc.settings.n_horizon, mpc.settings.t_step = HORIZON_PERIODS, period_s
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(mterm=casadi.DM(0), lterm=model.aux["cost"])
    mpc.set_rterm(**dict.fromkeys(moves, 0.0))
    for name, actuator in scenario.actuators.items():
        max_move = (actuator.max_rate or np.inf) * period_s
        mpc.bounds["lower", "_u", name], mpc.bounds["upper", "_u", name] = -max_move, max_move
        mpc.bounds["lower", "_x", f"last_{name}"], mpc.bounds["upper", "_x", f"last_{name}"] = actuator.range
    template = mpc.get_tvp_template()

    def get_time_varying_values(_):
        template["_tvp", :] = [casadi.DM(list(true_values.values()))] * (HORIZON_PERIODS + 1)
        return template

    mpc.set_tvp_fun(get_time_varying_values)
    mpc.setup()
    return mpc


def compare_with_mpc(run_path: str) -> None:
    run_directory = RunDirectory(run_path)
    scenario, plan = run_directory.load_scenario(), run_directory.load_plan()
    stage, signal_spec = resolve_stages(scenario)[-1], plan.task.interface
    ideal_batch = PlantBatch(scenario, replace(stage, real_instruments=False), EPISODE_COUNT, SEED)
    names = [
        *ideal_batch.physics.nominal,
        *scenario.disturbances,
        *(f"setpoint_{name}" for name in scenario.goals),
    ]
    true_values = dict.fromkeys(names, 0.0)
    controllers = [build_mpc(ideal_batch.scenario, true_values) for _ in range(EPISODE_COUNT)]

    def select_mpc_commands(plant_batch):
        commands = plant_batch.applied.astype(float)
        for row, mpc in enumerate(controllers):
            values = (
                *plant_batch.parameters[row],
                *plant_batch.state.disturbances[row],
                *plant_batch.setpoint[row],
            )
            true_values.update(zip(names, map(float, values), strict=True))
            state = np.concatenate([plant_batch.state.simulator.state[row], commands[row]])
            if not mpc.flags["set_initial_guess"]:
                mpc.x0 = state
                mpc.set_initial_guess()
            commands[row] += mpc.make_step(state).ravel()
        return commands, None

    mpc_cost = run_episodes(ideal_batch, select_mpc_commands).cost.mean()
    baseline_cost, policy_cost = (
        run_episodes(
            PlantBatch(scenario, stage, EPISODE_COUNT, SEED), LimitedController(controller, signal_spec)
        ).cost.mean()
        for controller in (
            Controller(signal_spec, plan.incumbent),
            PolicyFile.load(run_directory.policy_path),
        )
    )
    closed_gap = (baseline_cost - policy_cost) / (baseline_cost - mpc_cost)
    print(
        f"| {scenario.name} | {baseline_cost:.3g} | {policy_cost:.3g} | {mpc_cost:.3g} | {closed_gap:.0%} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directories", nargs="+")
    with limit_to_one_thread():
        for path in parser.parse_args().run_directories:
            compare_with_mpc(path)
