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
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class TrainerConfig(_Section):
    fsdp: PositiveInt = 1
    """The ranks that shard the model between them."""
    dp: PositiveInt = 1
    """The copies of that group."""
    tp: PositiveInt = 1
    """The size of tensor parallelism. Only `plan` takes more than 1."""
    pp: PositiveInt = 1
    """The number of pipeline stages. Only `plan` takes more than 1."""
    ep: PositiveInt = 1
    """The size of expert parallelism. Only `plan` takes more than 1."""
    dtype: DType = "float32"
    """The trainers' weights: `float32`, or for `plan` also `bfloat16` or `float16`."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's learning rate."""


class RolloutConfig(_Section):
    engine: Literal["transformers", "vllm"] = "transformers"
    """What generates the replies: `transformers` or `vllm`."""
    replicas: PositiveInt = 1
    """The copies of the model that generate."""
    tp: PositiveInt = 1
    """A replica's size of tensor parallelism. Only `plan` takes more than 1."""
    pp: PositiveInt = 1
    """A replica's number of pipeline stages. Only `plan` takes more than 1."""
    ep: PositiveInt = 1
    """A replica's size of expert parallelism. Only `plan` takes more than 1."""
    dtype: DType = "bfloat16"
    """The replicas' weights: `bfloat16`, `float16` or `float32`. The sender casts."""
    quant: Literal["fp8"] | None = None
    """`fp8` holds in block FP8 the weights that FP8 checkpoints do, and the others in `dtype`. Only for `plan`."""


class JobConfig(_Section):
    model: str | dict[str, Any]
    """A hub id; a folder or a config.json, relative to this file; or a transformers config written inline."""
    trainer: TrainerConfig = TrainerConfig()
    """The trainer group's layout and optimizer."""
    rollout: RolloutConfig = RolloutConfig()
    """The replicas, and the layout of each."""
    link_gbps: PositiveFloat = 400.0
    """Each rank's network bandwidth in Gbit/s, for the prediction of `plan`."""

    device: Literal["cpu", "cuda"] = "cpu"
    """`cpu`, or `cuda`, which takes one GPU for each trainer rank and each replica."""
    transport: Literal["auto", "shm", "verbs", "efa", "tcp"] = "auto"
    """`auto`, `shm`, `verbs`, `efa` or `tcp`, as for a `Sender`."""

    task: Literal["sums", "count"] = "sums"
    """`sums`: complete `Answer: 7 + 5 =` and end the line. `count`: give each token's successor, with no tokenizer."""
    steps: PositiveInt = 10
    """The optimizer steps to take, each on one batch."""
    prompts_per_step: PositiveInt = 4
    """The prompts in a batch."""
    group_size: int = Field(default=8, ge=2)
    """The replies to each prompt. GRPO compares them with each other, so it needs at least 2."""
    max_staleness: NonNegativeInt = 1
    """How many steps a token may lag behind the weights that train on it. 0 is synchronous."""
    checkpoint_every: PositiveInt = 50
    """The steps between checkpoints, and so the most work that a dead trainer can cost."""
    max_restarts: NonNegativeInt = 10
    """The actors that the whole job may replace. The trainers restart as a group, which counts as one."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For prompts, sampling, and a model with no weights. Asynchronous results also depend on when versions arrive."""
    timeout: PositiveFloat = 60.0
    """The seconds that an actor may give no sign of life, and the `timeout` of each `Sender` and `Receiver`."""
    stage_timeout: PositiveFloat = 1800.0
    """The seconds that any one stage may take: start-up, a batch of replies, a training step."""
    output: Path | None = None
    """The folder for the final model and the checkpoints, from the working directory. By default a new one in runs/."""
    archive: str | None = None
    """A URL, or a folder from the working directory, where the trainers also store their versions."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_models_config(cls, settings: object) -> object:
        if isinstance(settings, dict) and "model_type" in settings and "model" not in settings:
            raise ValueError("this is a model's config; name it as `model` in a job's, or give it to `plan --model`")
        return settings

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
