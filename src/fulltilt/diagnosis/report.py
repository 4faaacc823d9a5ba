"""From a `Profile` to the doctor's report."""

from collections.abc import Sequence

from fulltilt.diagnosis import causes, machine
from fulltilt.diagnosis.result import Diagnosis, Recommendation
from fulltilt.profiling import shares
from fulltilt.profiling.profile import Profile


def of(
    profile: Profile,
    *,
    advice: Sequence[Recommendation] = (),
    no_help: Sequence[list[str]] = (),
    untried: Sequence[list[str]] = (),
) -> Diagnosis:
    """The diagnosis of a profile, with the results of any remedies that were tried."""
    cause = causes.bottleneck(profile)
    return Diagnosis(
        run=profile.description,
        bottleneck=cause.phase,
        cause=cause.name,
        explanation=cause.sentence,
        shares=shares.of(profile.seconds),
        overlapped=profile.seconds["hidden_seconds"] / profile.wall_seconds,
        steps=profile.steps,
        seconds=profile.wall_seconds + profile.remaining_seconds,
        peak_memory_bytes=profile.peak_memory_bytes,
        status=profile.status,
        cores=profile.load.cores,
        cores_in_use=profile.cores_in_use,
        gpus=profile.load.gpus,
        flops=profile.flops_per_second,
        peak_flops=profile.peak_flops_per_second,
        advice=list(advice),
        no_help=list(no_help),
        untried=list(untried),
        lines=profile.env_lines if cause.phase == "environment" else [],
        findings=[*profile.notes, *machine.findings(profile.load), *causes.findings(profile)],
    )
