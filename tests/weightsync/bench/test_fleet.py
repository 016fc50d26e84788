import json
from functools import partial

import pytest

from tests.transports import require
from tests.veth import Host
from weightsync.bench.crew import Crew, Member
from weightsync.bench.errors import BenchError, require_memory
from weightsync.bench.fleet import run
from weightsync.bench.fleet.rank import Case, Rank
from weightsync.bench.workload import llama


def test_deltas_and_relays_are_measured_between_hosts(bench, tmp_path):
    require("tcp")
    Host(0).close()
    options = "sync --size-mib=8 --rounds=1 --changed=0.01,1 --link-gbps=1 --replicas=2 --json"
    report = json.loads(bench(options, f"--plot={tmp_path / 'bars.svg'}"))
    sent = {(case["replicas"], case["changed"]): case["nbytes"] / report["nbytes"] for case in report["cases"]}
    assert sent[1, None] == sent[2, None] == pytest.approx(1, rel=0.01)
    assert sent[1, 1] > 0.99 and sent[1, 0.01] < 0.01 and sent[2, 0.01] < 0.01
    assert len(report["targets"]) == 5
    assert "<svg" in (tmp_path / "bars.svg").read_text()


def test_the_fixed_cost_is_measured_for_any_number_of_ranks(bench):
    assert json.loads(bench("fixed-cost --ranks=3 --rounds=5 --json"))["p50_seconds"] > 0


def test_weights_that_did_not_arrive_are_noticed():
    with pytest.raises(BenchError, match="is wrong"), run._crew(llama(1 << 20), 1, None) as crew:
        assert Member("rollout", 1) in crew.call(Rank.open, Case(1, 0.01), "shm")
        run._play(crew, None, 0)
        crew.call(Rank.step, 0.01, 1)
        crew.call(Rank.check)


def test_a_rank_that_cannot_start_says_why():
    makers = {Member("trainer", 0): partial(require_memory, 1 << 60, "--size-mib")}
    with pytest.raises(BenchError, match=r"^trainer 0 failed: this takes .* lower --size-mib$"), Crew(makers) as crew:
        crew.call(id)


@pytest.mark.parametrize("options", ["--changed=0", "--changed=1%", "--changed=nan", "--parts=methods --replicas=2"])
def test_bad_options_are_refused(bench, options):
    assert options.partition("=")[0] in bench(f"sync {options}", status=2)
