"""A checkpoint's keys are a stored format, so they differ from the names of some fields of the memory."""

_KEY_BY_FIELD = {
    "process": "guard",
    "dwell": "switches",
    "is_claiming": "claiming",
    "is_requesting": "requesting",
    "fallback_cause": "demoted",
    "is_locked_out": "locked",
    "recovery_cycles": "quiet",
    "hold_streak": "ride_streak",
    "hold_load": "ride_load",
    "envelope_violation_cycles": "strange",
    "last_good": "good",
    "repeat_cycles": "still",
    "had_reply": "unbroken",
    "is_counter_stopped": "stopped",
    "refusal_score": "refusals",
    "mismatch_score": "disagreements",
    "overrun_score": "overruns",
    "feedback_mismatch_cycles": "astray",
    "timer": "dwell",
    "previous_command": "sent",
}


def get_checkpoint_key(field_name: str) -> str:
    return _KEY_BY_FIELD.get(field_name, field_name)
