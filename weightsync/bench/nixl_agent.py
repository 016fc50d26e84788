"""A NIXL agent, set up as it was fastest. `bench sync` and `bench engine` both use it."""

import os
import socket
import uuid
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from weightsync.engine.topology import interfaces

# Other segment sizes, queue sizes, socket buffers and rendezvous thresholds were no faster than UCX's own.
_UCX_TLS = {"shm": "sm", "tcp": "tcp", "verbs": "rc", "efa": "srd"}


def why_missing() -> str | None:
    return None if find_spec("nixl_cu12") else "NIXL is not installed: pip install --no-deps nixl-cu12==1.5.2"


def open_agent(transport: str, host: str, *, no_cma: bool = False) -> Any:
    """With no thread of its own: its owner polls it. The user's `UCX_*` variables hold, except for `UCX_TLS`."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    settings = {"UCX_TLS": "mm" if no_cma else _UCX_TLS[transport]}
    if transport == "tcp" and "UCX_NET_DEVICES" not in os.environ:
        settings["UCX_NET_DEVICES"] = _interface_at(host)
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)  # Read anew by each agent.
    try:
        nixl = import_module("nixl_cu12")
        agent = nixl.nixl_agent(uuid.uuid4().hex[:8], nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
        agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
    return agent


def _interface_at(host: str) -> str:
    address = interfaces.resolve(host)
    if address.startswith("127.") or address == "::1":
        return "lo"
    return next((name for _, name in socket.if_nameindex() if interfaces.address_of(name) == address), "all")
