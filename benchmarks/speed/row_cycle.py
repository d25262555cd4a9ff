"""A fault-free cycle of the loop without I/O, against stable-baselines3's `predict` alone, both at 1 kHz."""

from statistics import median

from measurement import measure_alternately
from realtime_loop import PERIOD_S, ProfilingClock, run_loop
from sb3_predictor import build_predictor
from tables import build_comparison_row

from bumpless.deploy.policy_file import PolicyFile

DURATION_S = 0.4
MAX_ATTEMPT_COUNT = 10  # On a busy machine the loop trips for overruns.


def measure_rows(context):
    policy = PolicyFile.load(context.train_briefly("quadruple_tank"))
    predict = build_predictor(policy.manifest)

    def measure_cycle_us():
        for _ in range(MAX_ATTEMPT_COUNT):
            busy_times_s, _, summary = run_loop(policy, DURATION_S)
            if summary["states"]["active"] > 0.9 * summary["cycles"]:
                return median(busy_times_s) * 1e6
        raise RuntimeError(f"under 90% of the cycles were active in {MAX_ATTEMPT_COUNT} attempts: {summary}")

    def measure_predict_us():
        clock = ProfilingClock(1.0)
        for slot in range(round(DURATION_S / PERIOD_S)):
            clock.wait_until(slot * PERIOD_S)
            predict()
        return median(clock.busy_times_s) * 1e6

    cycle_us, predict_us = measure_alternately(measure_cycle_us, measure_predict_us)
    yield build_comparison_row(
        "A fault-free cycle without I/O", cycle_us, "SB3's `predict`", predict_us, "us", 1
    )
