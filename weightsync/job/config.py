"""The job's config file, which `weightsync run` and `weightsync plan` both read."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from weightsync.archive import objects
from weightsync.errors import ArchiveError
from weightsync.models import locate

DType = Literal["float32", "bfloat16", "float16"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TrainerConfig(_Section):
    fsdp: PositiveInt = 1
    dp: PositiveInt = 1
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    ep: PositiveInt = 1
    dtype: DType = "float32"
    learning_rate: PositiveFloat = 1e-6


class RolloutConfig(_Section):
    engine: Literal["transformers", "vllm"] = "transformers"
    replicas: PositiveInt = 1
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    ep: PositiveInt = 1
    dtype: DType = "bfloat16"
    quant: Literal["fp8"] | None = None
    """Block FP8 for the weights that FP8 checkpoints have so. The others keep `dtype`."""


class JobConfig(_Section):
    model: str | dict[str, Any]
    """A hub id, the path of a folder or a config.json, or the settings of a transformers config."""
    trainer: TrainerConfig = TrainerConfig()
    rollout: RolloutConfig = RolloutConfig()
    link_gbps: PositiveFloat = 400.0
    """Each rank's network bandwidth, for the dry run's prediction."""

    device: Literal["cpu", "cuda"] = "cpu"
    transport: Literal["auto", "shm", "verbs", "efa", "tcp"] = "auto"

    task: Literal["sums", "count"] = "sums"
    steps: PositiveInt = 10
    prompts_per_step: PositiveInt = 4
    group_size: int = Field(default=8, ge=2)
    """Replies to each prompt. GRPO compares them with each other, so one is not enough."""
    max_staleness: NonNegativeInt = 1
    """How many steps a token may lag behind the weights that train on it. 0 is synchronous."""
    checkpoint_every: PositiveInt = 50
    """In steps: the most work that a dead trainer can cost."""
    max_restarts: NonNegativeInt = 10
    """In the whole job. The trainers' restart as a group counts as one."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    timeout_s: PositiveFloat = 1800.0
    """The longest wait for any one stage: start-up, a batch of replies, a training step."""
    silence_s: PositiveFloat = 60.0
    """How long an actor's process may give no sign of life before it is replaced. A busy one gives them."""
    output: Path | None = None
    """For the final model and the checkpoints, from the working directory. By default, a new folder in runs/."""
    archive: str | None = None
    """Where the trainers also store their versions: a URL, or a folder from the working directory."""

    @field_validator("archive")
    @classmethod
    def _locate_archive(cls, archive: str | None) -> str | None:
        try:
            return None if archive is None else objects.locate(archive)
        except ArchiveError as error:
            raise ValueError(str(error)) from None

    @field_validator("model", mode="plain")
    @classmethod
    def _locate(cls, model: object, info: ValidationInfo) -> str | dict[str, Any]:
        if isinstance(model, dict):
            return model
        if not isinstance(model, str) or not model.strip():
            raise ValueError("should be a hub id, a path, or the `key: value` lines of a transformers config")
        return locate(model, (info.context or {}).get("folder", Path()))


class RunnableConfig(JobConfig):
    """A job that the reference actors can run. The dry run takes many more layouts."""

    @property
    def trainer_ranks(self) -> int:
        return self.trainer.dp * self.trainer.fsdp

    @model_validator(mode="after")
    def _refuse_unimplemented(self) -> Self:
        faults = [
            f"{side}.{key}: {degree} is for `weightsync plan` only; {reason}"
            for side, reason in [
                ("trainer", "the reference trainer shards with fsdp and dp"),
                ("rollout", "each reference replica is one rank"),
            ]
            for key in ("tp", "pp", "ep")
            if (degree := getattr(getattr(self, side), key)) != 1
        ]
        if self.trainer.dtype != "float32":
            faults.append(f"trainer.dtype: the reference trainer keeps float32 weights, not {self.trainer.dtype}")
        if self.rollout.quant:
            faults.append("rollout.quant: fp8 is for `weightsync plan` only; the reference replicas do not run FP8")
        if self.prompts_per_step < self.rollout.replicas:
            faults.append(f"prompts_per_step: {self.rollout.replicas} replicas need at least one prompt each")
        if self.prompts_per_step * self.group_size < self.trainer_ranks:
            faults.append(
                f"prompts_per_step: {self.prompts_per_step} groups of {self.group_size} replies "
                f"are too few for {self.trainer_ranks} trainer ranks to have one each"
            )
        if faults:
            raise ValueError("\n  ".join(faults))
        return self
