import json

import pytest

from weightsync.bench.errors import BenchError
from weightsync.bench.kv import run
from weightsync.bench.kv.rank import DecodeEnd, Workload


def test_the_report_has_percentiles_and_speedups(bench):
    report = json.loads(bench("kv --layers=3 --pages=50 --rounds=3 --json"))
    assert (report["nbytes"], report["page_bytes"], report["transport"]) == (300 << 15, 32 << 10, "shm")
    ours, gloo = report["times"]["weightsync"], report["times"]["gloo"]
    assert 0 < ours["p50_seconds"] <= ours["p99_seconds"]
    assert report["speedup"]["vs_gloo"] == gloo["p50_seconds"] / ours["p50_seconds"]
    assert report["gloo_message_pages"] in run.GLOO_MESSAGE_PAGES
    assert [target["bound"] for target in report["targets"]] == [3, 0.8]


def spoil_one_bit(end):
    if isinstance(end, DecodeEnd):
        end.rows[end.rows_of(end.places)[-1], -1] ^= 1
        end.check("ours")


def test_one_wrong_bit_is_noticed():
    with pytest.raises(BenchError, match="wrong bytes landed in layer 1"), run.two_ends(Workload(2, 3), "shm") as crew:
        run.play(crew, "weightsync", 0)
        crew.call(spoil_one_bit)


@pytest.mark.parametrize(("options", "status"), [("--transport=pigeon", 2), ("--pages=0", 2), ("--pages=99999999", 1)])
def test_bad_options_are_refused(bench, options, status):
    assert options.partition("=")[0] in bench(f"kv {options}", status=status)
