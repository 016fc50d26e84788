"""Finds out whether this machine can sync.

Whatever touches a device, a library or sysfs runs in a child process with a deadline, since a broken driver can crash
or block its caller. So this module imports neither the engine nor torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from weightsync.doctor.child import Call, Outcome, run_all
from weightsync.doctor.finding import SECTIONS, TRANSPORTS, Finding

_IF_A_SURVEY_FAILS = "check `ulimit -v`, look in `dmesg` for a stuck driver, or install weightsync again"
_IF_A_WRITE_FAILS = {
    "shm": "check that no sandbox forbids memfd_create or Unix sockets, or pass transport='tcp'",
    "tcp": "check that the address is this host's, that `lo` is up, and that no firewall drops connections to it",
    "verbs": "check `ulimit -l` and `dmesg`, and try the port with `ibv_rc_pingpong`",
    "efa": "check `fi_info -p efa`, and that the security group allows all traffic to and from itself",
}
_IF_A_GPU_FAILS = (
    "check `nvidia-smi` and `dmesg`, and that the GPU has memory free; a first run may need more --timeout"
)


def examine(transports: Sequence[str] = (), *, timeout_s: float = 60.0, root: str = "/") -> list[Finding]:
    """`transports` must work, and only they are tried. By default, each one whose hardware is here must."""
    survey, *others = run_all(
        [
            Call("weightsync.doctor.survey:survey", (root, transports)),
            Call("weightsync.doctor.versions:versions", (root,)),
            Call("weightsync.doctor.versions:libraries", ()),
        ],
        timeout_s,
    )
    findings = []
    for outcome, subject in zip(others, ("drivers", "libraries"), strict=True):
        if outcome.error:
            findings.append(Finding.explained("versions", subject, "warning", outcome.error, _IF_A_SURVEY_FAILS))
        else:
            findings += [Finding(**each) for each in outcome.value]
    if survey.error:
        findings.append(Finding.explained("transports", "survey", "failed", survey.error, _IF_A_SURVEY_FAILS))
    else:
        findings += [Finding(**each) for each in survey.value["findings"]]
        findings += (verdicts := list(_try(survey.value["trials"], timeout_s)))
        working = [each.subject for each in verdicts if each.status == "ok" and each.subject in TRANSPORTS]
        if survey.value["try_gpus"] and working:
            findings += _try_gpus(working, timeout_s)
    return sorted(findings, key=_order)


def _try(trials: Sequence[tuple[str, list[str]]], timeout_s: float) -> Iterator[Finding]:
    outcomes = run_all([Call("weightsync.doctor.loopback:write", trial) for trial in trials], timeout_s)
    for (transport, nics), outcome in zip(trials, outcomes, strict=True):
        yield _verdict(transport, nics, outcome)


def _verdict(transport: str, nics: Sequence[str], outcome: Outcome) -> Finding:
    subject = " ".join([transport, *nics])
    if outcome.error:
        return Finding.explained("transports", subject, "failed", outcome.error, _IF_A_WRITE_FAILS[transport])
    over = "" if nics or transport == "shm" else f" over {', '.join(outcome.value['rails'])}"
    detail = f"a write of {outcome.value['nbytes']:,} bytes{over} arrived intact"
    if outcome.value["emulated"]:
        detail += ", on TCP, since WEIGHTSYNC_TEST_EFA_SEED is set"
    return Finding("transports", subject, "ok", detail, data=outcome.value)


def _try_gpus(transports: Sequence[str], timeout_s: float) -> Iterator[Finding]:
    [count] = run_all([Call("weightsync.doctor.gpu:count", ())], timeout_s)
    if count.error:  # Weights on the host still sync.
        yield Finding.explained("gpus", "GPU memory", "warning", count.error, _IF_A_GPU_FAILS)
        return
    trials = [(transport, f"cuda:{index}") for index in range(count.value) for transport in transports]
    outcomes = run_all([Call("weightsync.doctor.gpu:write", trial) for trial in trials], timeout_s)
    for (transport, gpu), outcome in zip(trials, outcomes, strict=True):
        yield _gpu_verdict(f"{gpu} {transport}", outcome)


def _gpu_verdict(subject: str, outcome: Outcome) -> Finding:
    if outcome.error:
        return Finding.explained("gpus", subject, "failed", outcome.error, _IF_A_GPU_FAILS)
    data = outcome.value
    detail = f"a write of {data['nbytes']:,} bytes within {data['pci'].lower()} arrived intact"
    if data["detours"]:
        message = f"{detail}, but {data['detours'][0]}"
        return replace(Finding.explained("gpus", subject, "warning", message, _IF_A_GPU_FAILS), data=data)
    return Finding("gpus", subject, "ok", detail, data=data)


def _order(finding: Finding) -> tuple[int, int]:
    first = finding.subject.partition(" ")[0]
    return SECTIONS.index(finding.section), TRANSPORTS.index(first) if first in TRANSPORTS else 0
