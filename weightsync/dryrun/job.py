"""The dry run of a job's config."""

from weightsync.dryrun.forecast import Forecast
from weightsync.dryrun.manifests import rollout_manifests, trainer_manifests
from weightsync.dryrun.mesh import Mesh
from weightsync.dryrun.quantisation import Quantisation
from weightsync.dryrun.skeleton import Skeleton
from weightsync.errors import PlanError
from weightsync.job.config import JobConfig
from weightsync.manifest import Manifest
from weightsync.models import model_config
from weightsync.plan import Planner

# On each side. A slip of the finger should get a message, and not take all the memory there is.
MAX_RANKS = 8192


def meshes(job: JobConfig) -> tuple[Mesh, Mesh]:
    """The trainer group's, and each replica's."""
    trainer, rollout = job.trainer, job.rollout
    return (
        Mesh(pp=trainer.pp, dp=trainer.dp, fsdp=trainer.fsdp, ep=trainer.ep, tp=trainer.tp),
        Mesh(pp=rollout.pp, ep=rollout.ep, tp=rollout.tp),
    )


def forecast_job(job: JobConfig, changed: float | None = None) -> Forecast:
    model, trainers, replica = lay_out(job)
    replicas = {str(index): replica for index in range(job.rollout.replicas)}
    return Forecast.of(Planner(trainers), replicas, model.parameters, job.link_gbps, changed)


def lay_out(job: JobConfig) -> tuple[Skeleton, list[Manifest], list[Manifest]]:
    """Gives the trainers' manifests and a replica's. Raises `PlanError` with every reason why that is impossible."""
    config = model_config(job.model)
    model = Skeleton.of(config)
    quantisation = Quantisation.of(model, config) if job.rollout.quant else None
    trainer, rollout = meshes(job)
    faults = []
    for side, mesh, groups in (("trainer", trainer, 1), ("rollout", rollout, job.rollout.replicas)):
        faults += [f"{side}.{fault}" for fault in mesh.faults(model)]
        if groups * mesh.ranks > MAX_RANKS:
            faults += [f"{side}: the sizes multiply to {groups * mesh.ranks} ranks; a dry run takes up to {MAX_RANKS}"]
    faults += [f"rollout.{fault}" for fault in quantisation.faults(rollout)] if quantisation else []
    if faults:
        raise PlanError(faults)

    replica = rollout_manifests(model, rollout, job.rollout.dtype, quantisation.formats if quantisation else None)
    return model, trainer_manifests(model, trainer, job.trainer.dtype), replica
