import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.channels import PATIENCE_S, Channel, assert_serves, blank, deliver, train, trained
from weightsync.cli import main


@pytest.fixture(autouse=True)
def _keep_the_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def server():
    command = [sys.executable, "-m", "weightsync", "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


def test_it_hosts_a_channel_on_loopback_until_it_is_stopped(server):
    address = json.loads(server.stdout.readline())["store"]
    sockets = psutil.Process(server.pid).net_connections()
    listening = [f"{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [address]
    assert address.startswith("127.0.0.1:")
    with Channel(store=address) as channel:
        sender, receiver = channel.sender(source := trained(0)), channel.receiver(served := blank())
        for version in (1, 2):
            train(source, version)
            deliver(sender, receiver)
            assert_serves(served, version)
    server.send_signal(signal.SIGINT)
    assert (*server.communicate(timeout=PATIENCE_S), server.returncode) == ("", "", 0)


def test_ranks_are_given_the_hosts_name_and_not_a_wildcard(monkeypatch, capsys):
    monkeypatch.setattr("weightsync.channel.store.serve", lambda host, port: SimpleNamespace(port=port))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(signal, "pause", sys.exit)
    with pytest.raises(SystemExit):
        main(["serve", "--host", "0.0.0.0", "--json"])
    assert json.loads(capsys.readouterr().out) == {"store": f"{socket.gethostname()}:29600"}


def test_a_port_in_use_is_a_usage_error(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as exited:
        main(["serve", "--port", str(taken.getsockname()[1])])
    assert exited.value.code == 2
    assert ": Address already in use; choose" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--port", "65536"], ["--host", "a..b"]])
def test_an_impossible_address_is_a_usage_error(arguments, capsys):
    with pytest.raises(SystemExit) as exited:
        main(["serve", *arguments])
    assert exited.value.code == 2
    assert arguments[0] in capsys.readouterr().err
