import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.veth import Host
from weightsync.bench import nixl_agent
from weightsync.bench.engine import pool, rails, receiver, sender
from weightsync.bench.engine.methods import Site, methods_on
from weightsync.bench.engine.pool import Case
from weightsync.bench.engine.report import report
from weightsync.bench.engine.sender import Effort, Result, Sender, stream
from weightsync.bench.errors import BenchError
from weightsync.bench.sync.methods import why_missing

QUICK = "engine --pool-mib=2 --rounds=1"
EFFORT = Effort(pool_bytes=1 << 20, rounds=1, depth=4)


def require(reason):
    if reason:
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _shortest_turns(monkeypatch):
    monkeypatch.setattr(sender, "TURN_S", 0)


def test_every_method_delivers_without_torch():
    require(why_missing("tcp") or nixl_agent.why_missing())
    program = (
        "import sys; sys.modules['torch'] = None; from weightsync.bench.engine import run, sender; "
        "sender.TURN_S, run.PAGES_PER_WRITE = 0, 5; from weightsync.cli import main; main()"
    )
    words = f"bench {QUICK} --transport=shm,tcp --sizes=3K,1M --page-sizes=1K --json".split()
    report = json.loads(subprocess.check_output([sys.executable, "-c", program, *words]))

    assert report.keys() == {"effort", "cases", "speedup", "targets", "skipped"}
    assert report["skipped"] == {}
    assert report["speedup"]["shm_vs_memcpy"] is None  # It needs 32 MiB.
    assert report["speedup"]["tcp_vs_socket"] > 0
    everything = {"shm": ["weightsync", "nixl", "nixl, no CMA", "memcpy"], "tcp": ["weightsync", "nixl", "socket"]}
    assert [(row["transport"], row["page_bytes"], row["pages"], row["method"]) for row in report["cases"]] == [
        (transport, page_bytes, pages, method)
        for transport, methods in everything.items()
        for page_bytes, pages in [(3 << 10, 1), (1 << 20, 1), (1 << 10, 5)]
        for method in (methods if pages == 1 else methods[:-1])
    ]
    for row in report["cases"]:
        assert 0 < row["p50_seconds"] <= row["p95_seconds"] <= row["p99_seconds"]
        assert row["rounds_bytes_per_second"] == [row["bytes_per_second"]]
        assert (row["over_nixl"] is not None) == (row["method"] == "weightsync")
    assert {tuple(target) for target in report["targets"]} == {("name", "measured", "relation", "bound", "met")}


def test_a_listener_serves_a_peer(bench):
    command = [sys.executable, "-m", "weightsync", "bench", "engine", "--listen=127.0.0.1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as listener:
        try:
            address = listener.stderr.readline().split()[-1]
            output = bench(f"{QUICK} --peer={address} --transport=shm --methods=weightsync --page-sizes=1K")
            assert listener.wait(30) == 0
        finally:
            listener.kill()
    firsts = [line.partition("  ")[0] for line in output.splitlines()[2:] if line.strip()]
    assert firsts == ["shm", "256 x 1 KiB", "Target", "shm: 1 KiB pages, millions a second"]


def test_rails_are_compared_in_namespaces_of_their_own(bench, monkeypatch):
    require(why_missing("tcp"))
    Host(0).close()
    monkeypatch.setattr(rails, "CASE", Case(1 << 20))
    report = json.loads(bench("rails --rounds=1 --json"))
    speeds = {case["rails"]: case["bytes_per_second"] for case in report["cases"]}
    assert (report["link_gbps"], list(speeds)) == (1, [1, 2, 4])
    assert [(target["name"], target["measured"]) for target in report["targets"]] == [
        (f"{count} rails, over one", speeds[count] / speeds[1]) for count in (2, 4)
    ]


@pytest.mark.parametrize("method", methods_on("shm") + methods_on("tcp"), ids=str)
def test_one_wrong_bit_fails_the_run(method):
    require(why_missing(method.transport) or (method.kind == "nixl" and nixl_agent.why_missing()))
    with (
        pytest.raises(BenchError, match=f"^{method}.* wrong bytes landed at offset 777,776"),
        receiver.started(site := Site("127.0.0.1")) as control,
        Sender(control, site, EFFORT) as ours,
    ):
        ours.open(method)
        ours._source[777_777] ^= 1
        ours.warm_up()


@pytest.mark.parametrize("case", [Case(3 << 10), Case(1 << 10, 7), Case(512 << 10)], ids=str)
def test_the_check_sees_lost_swapped_and_stray_pages(case):
    source, target, route = pool.source(2 << 20), pool.zeros(2 << 20), pool.draw(case, 2 << 20, 3, seed=0)
    size, sources, places = case.page_bytes, route.sources.ravel(), route.places.ravel()

    def land(sources, places):
        for page, place in zip(sources, places, strict=True):
            target[place * size :][:size] = source[page * size :][:size]

    land(sources, places)
    pool.check_and_clear(target, route)
    pool.check_clear(target)
    for wrong in [(sources[:-1], places[:-1]), (sources[::-1], places)]:
        land(*wrong)
        with pytest.raises(BenchError, match="wrong bytes"):
            pool.check_and_clear(target, route)
    with pytest.raises(BenchError, match="no write was sent"):
        pool.check_clear(target)


@pytest.mark.parametrize(
    ("depth", "group", "expected"), [(1, 1, "0.1.2.0.1.2.0."), (4, 2, "0120.12.0.."), (5, 2, "01201.20...")]
)
def test_no_more_than_the_depth_is_in_flight(depth, group, expected):
    events = []
    stream(events.append, lambda: events.append("."), SimpleNamespace(writes=7, group=group), 3, depth)
    assert "".join(map(str, events)) == expected


def test_targets_take_nixl_at_its_best_and_ours_at_its_worst():
    ours, nixl, no_cma, memcpy = methods_on("shm")
    large, paged = Case(32 << 20), Case(64 << 10, 256)
    figures = [(ours, large, 8, 2), (nixl, large, 4, 5), (no_cma, large, 2, 3), (memcpy, large, 10, 1)]
    figures += [(ours, paged, 6, 1), (nixl, paged, 1, 9), (no_cma, paged, 8, 9)]
    found = report(EFFORT, [Result(method, case, [speed, 0.5], [delay]) for method, case, speed, delay in figures], {})

    assert found.figures["speedup"] == {"shm_vs_memcpy": 0.8, "tcp_vs_socket": None}
    assert [(target.name, target.measured, target.met) for target in found.targets] == [
        ("shm: 32 MiB writes, over memcpy", 0.8, False),
        ("shm: 64 KiB pages, over 32 MiB writes", 0.75, False),
        ("shm: bandwidth, over NIXL's, at the worst size", 0.75, False),
        ("shm: NIXL's p50, over ours, at the worst size", 1.5, True),
    ]


def test_a_missing_nixl_is_skipped_with_its_remedy(monkeypatch, bench):
    monkeypatch.setitem(sys.modules, "nixl_cu12", None)
    output = bench(f"{QUICK} --transport=shm --sizes=4K")
    assert "memcpy" in output
    assert "Skipped nixl on shm: NIXL is not installed: pip install" in output


@pytest.mark.parametrize(
    "flags",
    [
        "--sizes=64",
        "--page-sizes=0K",
        "--pool-mib=1",
        "--transport=udp --sizes=1K",
        "--methods=memcpy --page-sizes=1K --transport=shm",
        "--listen=127.0.0.1 --peer=127.0.0.1:1",
        "--listen=127.0.0.1:http",
        "--peer=127.0.0.1 --sizes=1K",
    ],
)
def test_bad_flags_are_refused(flags, bench):
    assert flags.partition("=")[0] in bench(f"{QUICK} {flags}", status=2)
