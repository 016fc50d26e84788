"""The dry run against real syncs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightsync as ws
from tests.weightsync.dryrun.tiny import DENSE, MOE
from weightsync.channel.store import serve
from weightsync.cli import main
from weightsync.dryrun.job import forecast_job
from weightsync.job.config import JobConfig
from weightsync.models import model_config


@pytest.fixture
def store():
    server = serve("127.0.0.1", 0)
    yield f"127.0.0.1:{server.port}"


def build(settings, dtype):
    return AutoModelForCausalLM.from_config(model_config(settings), dtype=dtype)


def tp_shards(settings, rank):
    """One of two ranks' shards, cut by name as an engine would."""
    found = []
    for shard in ws.shards(build(settings, torch.bfloat16)):
        tensor, offset = shard.tensor, [0] * shard.tensor.ndim
        *_, module, key = shard.name.split(".")
        if module in ("o_proj", "down_proj"):
            dim = 1 if key == "weight" else None
        else:
            dim = 0 if module.endswith(("_proj", "embed_tokens", "lm_head")) else None
        if dim is not None:
            chunks = tensor.chunk(2, dim)
            tensor, offset[dim] = chunks[rank], rank * chunks[0].size(dim)
        found.append(ws.Shard(shard.name, tensor, shard.shape, offset))
    return found


def sync_from_fsdp2(settings, store, dp):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dp, dist.get_world_size() // dp), mesh_dim_names=("dp", "fsdp"))
    model = fully_shard(build(settings, torch.float32), mesh=mesh)
    with ws.Sender(model, "policy", store=store, min_replicas=2) as sender:
        return sender.sync().nbytes


@pytest.mark.parametrize(("settings", "dp", "fsdp"), [(MOE, 1, 3), (DENSE, 2, 2)], ids=["experts", "tied-hsdp"])
def test_each_trainer_rank_sends_the_bytes_that_were_planned(workers, store, settings, dp, fsdp):
    ranks = [(replica, rank, tp_shards(settings, rank)) for replica in "ab" for rank in range(2)]

    def receiver(replica, rank, shards):
        return ws.Receiver(shards, "policy", replica=replica, rank=rank, world_size=2, store=store, mode="copy")

    with ThreadPoolExecutor(len(ranks)) as threads, ExitStack() as stack:
        for each in threads.map(receiver, *zip(*ranks, strict=True)):
            stack.enter_context(each)
        sent = workers.run(sync_from_fsdp2, dp * fsdp, settings, store, dp)

    job = JobConfig(model=settings, trainer={"dp": dp, "fsdp": fsdp}, rollout={"tp": 2})
    assert sent == [2 * load.nbytes for load in forecast_job(job).trainers]  # On one host, no replica relays.


def plan(capsys, *arguments):
    with pytest.raises(SystemExit) as exited:
        main(["plan", *arguments])
    return exited.value.code, *capsys.readouterr()


def test_a_live_channel_plans_as_its_model_does(store, capsys):
    with (
        ws.Receiver(build(DENSE, torch.bfloat16), "policy", replica="0", store=store, mode="copy"),
        ws.Sender(build(DENSE, torch.float32), "policy", store=store) as sender,
    ):
        sent = sender.sync().nbytes
        status, out, _ = plan(capsys, "--channel", "policy", "--store", store, "--json")
    assert status == 0
    assert json.loads(out) == forecast_job(JobConfig(model=DENSE)).as_json()
    assert json.loads(out)["bytes_total"] == sent


def test_a_live_channel_that_cannot_sync_is_explained(store, capsys):
    with (
        ws.Receiver({"wieght": torch.zeros(4)}, "policy", replica="east", store=store),
        ws.Sender({"weight": torch.ones(4)}, "policy", store=store),
    ):
        status, _, err = plan(capsys, "--channel", "policy", "--store", store)
    assert status == 2
    assert "replica east: wieght" in err


def test_a_channel_without_both_sides_is_a_failure(store, capsys):
    status, _, err = plan(capsys, "--channel", "policy", "--store", store)
    assert (status, "policy" in err) == (1, True)
    with ws.Sender({"weight": torch.ones(4)}, "policy", store=store):
        status, _, err = plan(capsys, "--channel", "policy", "--store", store)
    assert (status, "no replica" in err) == (1, True)


def test_a_channel_is_found_in_the_running_ray_cluster(ray_head, ray_namespace):
    command = [sys.executable, "-m", "weightsync", "plan", "--channel", "policy", "--namespace", ray_namespace]
    with ws.Receiver({"weight": torch.zeros(100)}, "policy"), ws.Sender({"weight": torch.ones(100)}, "policy"):
        result = subprocess.run(command, env=ray_head.environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "400 B in 1 write" in result.stdout
