"""The text that the terminal and the HTML page share. It depends only on the content of `report.json`."""

from collections.abc import Iterator

from .report_types import AcceptanceReport, FaultInjectionReport, LawSummary, Remedy, Report, SiteLimits

# An accepted policy gets a caution from this fraction of episodes with a fallback, or below this gain margin.
_FALLBACK_FRACTION_THRESHOLD, _GAIN_MARGIN_THRESHOLD = 0.01, 1.25


def get_controller_names(report: AcceptanceReport) -> dict[str, str]:
    """The display names of the keys of `report["controllers"]`."""

    def get_law_name(law: LawSummary) -> str:
        return {"expression": "baseline", "hysteresis": "hysteresis"}.get(law["type"], law["type"].upper())

    baseline, retuned = get_law_name(report["baseline"]), report["retuned"]
    tuned = f"retuned {get_law_name(retuned)}" if retuned else f"exported {baseline}"
    return {
        "policy": tuned if report["algorithm"] == "baseline" else "policy",
        "baseline": f"present {baseline}" if retuned else baseline,
        "retuned": tuned,
    }


def format_headline(report: Report) -> str:
    if report["algorithm"] == "baseline":
        return f"{'ACCEPTED' if report['accepted'] else 'NOT ACCEPTED'}: the baseline alone"
    if report["accepted"]:
        return "ACCEPTED" if report["training_finished"] else "ACCEPTED, though training never finished"
    if adaptation := report.get("adaptation"):
        running = adaptation["running"]
        if running["cost"] <= report["cost"]["baseline"] and not running["trips"] and running["holds_goals"]:
            return "NOT ACCEPTED: keep the running policy"
    baseline = get_controller_names(report)["baseline"]
    if report["controllers"]["baseline"]["trips"]:
        return f"NOT ACCEPTED, and the {baseline} trips too"
    if not report["controllers"]["baseline"]["holds_goals"]:
        return f"NOT ACCEPTED, and the {baseline} does not hold the goals"
    return f"NOT ACCEPTED: keep the {baseline}"


def format_site_limits(site_limits: SiteLimits) -> str:
    """Format an equipment file's `limits` as dotted keys."""
    return "; ".join(
        f"{name}.{key}: {value}" for name, keys in site_limits.items() for key, value in keys.items()
    )


def format_remedy(remedy: Remedy) -> str:
    """Format `remedy` as the scenario keys that apply it."""
    if authority := remedy.get("authority"):
        entries = ", ".join(f"{name}: {100 * fraction:.3g}%" for name, fraction in authority.items())
        return f"training.authority: {{{entries}}}"
    spans = remedy["operate"].items()
    return "; ".join(f"limits.{name}.operate: [{low:g}, {high:g}]" for name, (low, high) in spans)


def format_requirement_name(subject: str, measure: str) -> str:
    return f"{subject} {measure.replace('_', ' ')}".strip()


def list_cautions(report: Report) -> list[str]:
    """Warnings that do not affect the verdict."""
    is_learned = report["algorithm"] != "baseline"
    cautions = [
        f"The limit on {format_requirement_name(requirement['subject'], requirement['measure'])} "
        "was not tested: no setpoint step was large and long enough."
        for requirement in report["requirements"]
        if not requirement["measured"]
    ]
    if not report["training_finished"]:
        cautions.append("Training never finished: this is its best policy so far. Complete it with --resume.")
    if is_learned and report["authority"] != report["trained_authority"]:
        exported = format_remedy({"authority": report["authority"]})
        trained = format_remedy({"authority": report["trained_authority"]})
        cautions.append(
            f"The guard could not contain a faulty policy at {trained}, so the file is limited to, and was "
            f"judged at, {exported}. Training at that authority may save more."
        )
    if report["accepted"]:
        cautions += _list_margin_cautions(report)
    elif is_learned:
        cautions += [*_list_baseline_failures(report), _select_advice(report)]
    if adaptation := report.get("adaptation"):
        cautions += [f"In adapting: {warning}." for warning in adaptation["warnings"]]
        if trip_count := adaptation["running"]["trips"]:
            cautions.append(f"On the refitted plant, the running policy trips in {trip_count} episodes.")
    if not report["fallback_recovers"]:
        cautions.append(
            "The fallback cannot recover every state that this controller visits, so falling back will trip."
        )
    if (drill := report["drill"]) and not drill["held"]:
        cautions.append(_describe_uncontained_faults(drill))
    return cautions


def _list_margin_cautions(report: Report) -> Iterator[str]:
    causes = report["controllers"]["policy"]["fallback_causes"]
    if (episode_count := sum(causes.values())) >= _FALLBACK_FRACTION_THRESHOLD * report["episodes"]:
        yield f"The fallback took over in {episode_count} episodes, mostly because {_get_main_cause(causes)}."
    if (gain := report["robustness"]["gain"]["policy"])["stands"] < _GAIN_MARGIN_THRESHOLD:
        yield (
            f"The gain margin is small: beyond the declared variation the policy fails at "
            f"x{gain['fails_at']:g} the gain ({gain['because']}). If the plant may differ that much, "
            "widen its ranges."
        )


def _list_baseline_failures(report: Report) -> Iterator[str]:
    baseline = get_controller_names(report)["baseline"]
    for requirement in report["requirements"]:
        if not requirement["baseline_met"]:
            name = format_requirement_name(requirement["subject"], requirement["measure"])
            yield f"The {baseline} misses the limit on {name}."
    if trip_count := report["controllers"]["baseline"]["trips"]:
        yield f"The {baseline} trips in {trip_count} episodes."


def _select_advice(report: Report) -> str:
    if report["controllers"]["policy"]["trips"]:
        return (
            "To stay inside the limits, ask for gentler moves (a profile on the goal, or narrower "
            "setpoints and starts), or widen the limits. The report's worst episode shows what happens."
        )
    if not report["controllers"]["policy"]["holds_goals"]:
        return (
            "Check that the actuators can reach every setpoint (`bumpless check`), that `changes_every` "
            "leaves time to settle, and that each `tolerance` is one that the plant can keep."
        )
    if any(
        requirement["measured"] and requirement["bound"] is None for requirement in report["requirements"]
    ):
        return "Raise accept.episodes in the run's scenario.yaml, and evaluate again."
    if not all(requirement["met"] for requirement in report["requirements"]):
        return "Try a higher weight on that goal, a looser limit, or --set training.effort=3."
    return "Training for longer may help: --set training.effort=3."


def _describe_uncontained_faults(drill: FaultInjectionReport) -> str:
    faults = [
        name.replace("_", "-") for name, fault in drill["faults"].items() if fault["reached_trip_limit"]
    ]
    cause = f" (mostly: {_get_main_cause(drill['trip_causes'])})" if drill["trip_causes"] else ""
    remedies = []
    if authority := drill["proposals"]["authority"]:
        remedies.append(format_remedy({"authority": authority}))
    if operate := drill["proposals"]["operate"]:
        remedies.append(format_remedy({"operate": operate}))
    advice = f"It held with {', or with '.join(remedies)}." if remedies else "No remedy that was tried held."
    return (
        f"In the drill of the guard, a faulty policy ({', '.join(faults)}) reached a trip limit{cause}. "
        f"{advice} The file engages only with `allow_uncontained_policy: true` in the equipment file."
    )


def _get_main_cause(episode_counts: dict[str, int]) -> str:
    return max(episode_counts, key=episode_counts.__getitem__)
