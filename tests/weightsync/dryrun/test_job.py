from pathlib import Path

import pytest

from tests.weightsync.dryrun.tiny import DENSE, MOE
from weightsync.config import load
from weightsync.dryrun.job import forecast_job
from weightsync.dryrun.timing import HANDSHAKE_SECONDS, WRITE_SECONDS
from weightsync.errors import PlanError, UsageError
from weightsync.job.config import JobConfig

CONFIGS = Path(__file__).parents[3] / "configs"

# Parameters, trainer ranks, rollout ranks, and the gigabytes into each of those.
SHIPPED = {
    "deepseek-v3": (671_026_404_352, 256, 128, 75.3),
    "kimi-k2": (1_026_408_209_408, 256, 128, 87.2),
    "llama-3.1-70b": (70_553_706_496, 64, 32, 35.3),
    "qwen3-235b-a22b": (235_093_634_560, 128, 32, 59.0),
    "qwen3-8b": (8_190_735_360, 8, 8, 8.2),
}


@pytest.mark.parametrize("name", [path.stem for path in sorted(CONFIGS.glob("models/*.json"))])
def test_each_shipped_config_plans_its_model(name):
    forecast = forecast_job(load(CONFIGS / f"{name}.yaml", JobConfig))
    gigabytes = {round(load.nbytes / 1e9, 1) for load in forecast.rollouts}
    assert (forecast.parameters, len(forecast.trainers), len(forecast.rollouts), *gigabytes) == SHIPPED[name]
    assert all(load.nbytes == load.weights_bytes for load in forecast.rollouts)
    assert 1 < forecast.predicted_seconds / forecast.bound_seconds < 1.1


def test_the_busiest_link_sets_the_bound():
    one_sender = forecast_job(JobConfig(model=DENSE, rollout={"tp": 2}, link_gbps=8))
    assert (one_sender.busiest.replica, one_sender.delivery) == (None, "direct")
    assert one_sender.bound_seconds == pytest.approx(one_sender.bytes_total / 1e9)
    overheads = HANDSHAKE_SECONDS + one_sender.writes * WRITE_SECONDS
    assert one_sender.predicted_seconds == pytest.approx(one_sender.bound_seconds + overheads, rel=0.01)

    nbytes = 2 * one_sender.parameters  # The tied embedding travels once.
    one_receiver = forecast_job(JobConfig(model=DENSE, trainer={"dp": 4}, link_gbps=8))
    assert (one_receiver.busiest.replica, one_receiver.bytes_total) == ("0", nbytes)
    assert one_receiver.bound_seconds == pytest.approx(nbytes / 1e9)


@pytest.mark.parametrize(
    ("fsdp", "chains"), [(1, [["0", "1", "2", "3"]]), (2, [["0", "1"], ["2", "3"]]), (4, [["0"], ["1"], ["2"], ["3"]])]
)
def test_replicas_relay_what_the_trainers_links_cannot_carry(fsdp, chains):
    forecast = forecast_job(JobConfig(model=DENSE, trainer={"fsdp": fsdp}, rollout={"replicas": 4}))
    assert (forecast.chains, forecast.delivery) == (chains, "direct" if fsdp == 4 else "relayed")
    copy = 2 * forecast.parameters
    assert (sum(load.nbytes for load in forecast.trainers), forecast.bytes_total) == (len(chains) * copy, 4 * copy)


def test_memory_follows_each_sides_dtype_and_counts_the_spare_buffer():
    forecast = forecast_job(JobConfig(model=DENSE))
    (trainer,), (rollout,) = forecast.trainers, forecast.rollouts
    sizes = (trainer.memory_bytes, rollout.weights_bytes, rollout.memory_bytes)
    assert sizes == (4 * forecast.parameters, 2 * forecast.parameters, 4 * forecast.parameters)


ODD_HEADS = DENSE | {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("model", "layout", "expected"),
    [
        (DENSE, {"tp": 3}, "tp=3 does not divide the 8 attention heads; use a tp of 1, 2, 4 or 8"),
        (DENSE, {"tp": 16}, "tp=16 does not divide the 8 attention heads; use a tp of 1, 2, 4 or 8"),
        (
            ODD_HEADS,
            {"tp": 6},
            "tp=6 neither divides nor is a multiple of the 4 KV attention heads; use a tp of 1, 2, 4 or 12",
        ),
        (DENSE, {"pp": 4}, "pp=4 leaves a stage without a layer; use a pp of at most 3"),
        (DENSE, {"ep": 2}, "ep=2 needs experts, and transformers lists none for this model; use ep=1"),
        (MOE, {"ep": 3}, "ep=3 does not divide the 4 experts; use an ep of 1, 2 or 4"),
    ],
)
def test_an_impossible_layout_is_explained_on_both_sides_with_sizes_that_work(model, layout, expected):
    with pytest.raises(PlanError) as caught:
        forecast_job(JobConfig(model=model, trainer=layout, rollout=layout))
    assert caught.value.faults == (f"trainer.{expected}", f"rollout.{expected}")


def test_absurdly_many_ranks_are_refused():
    with pytest.raises(PlanError, match="rollout: the sizes multiply to 2000000000 ranks"):
        forecast_job(JobConfig(model=DENSE, rollout={"replicas": 10**9, "tp": 2}))


def test_a_model_that_cannot_be_built_is_bad_input():
    with pytest.raises(UsageError, match=r"cannot build this llama model.*negative dimension"):
        forecast_job(JobConfig(model=DENSE | {"intermediate_size": -1}))
