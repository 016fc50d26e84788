"""What the system allows: memory on made-up /proc and cgroup trees, and descriptors in this process."""

import resource
import socket

import pytest

from weightsync import TransportError
from weightsync.engine.limits import available_memory, require_descriptors

MIB = 1 << 20
HOST = {"proc/meminfo": "MemTotal: 9999999 kB\nMemAvailable: 1024000 kB\nSwapFree: 24576 kB\nHugePages_Total: 0\n"}
HOST_ROOM = 1024 * MIB, "the host's free memory"


def version_2(folder, limit_mib, used_mib, cached_mib=0):
    return {
        f"sys/fs/cgroup/{folder}/memory.max": f"{limit_mib * MIB if limit_mib else 'max'}\n",
        f"sys/fs/cgroup/{folder}/memory.current": f"{used_mib * MIB}\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"shmem {MIB}\nactive_file {cached_mib * MIB}\ninactive_file 0\n",
    }


def version_1(folder, limit_mib, used_mib, cached_mib=0):
    return {
        f"sys/fs/cgroup/memory/{folder}/memory.limit_in_bytes": f"{limit_mib * MIB}\n",
        f"sys/fs/cgroup/memory/{folder}/memory.usage_in_bytes": f"{used_mib * MIB}\n",
        f"sys/fs/cgroup/memory/{folder}/memory.stat": f"total_active_file 0\ntotal_inactive_file {cached_mib * MIB}\n",
    }


def container(room_mib, limit_mib):
    return room_mib * MIB, f"the container's memory limit of {limit_mib} MiB"


CASES = {
    "no cgroup files": ("0::/job\n", {}, HOST_ROOM),
    "a kernel without cgroups": (None, {}, HOST_ROOM),
    "no limit": ("0::/job\n", version_2("job", None, 100), HOST_ROOM),
    "a limit above the host's memory": ("0::/job\n", version_2("job", 4096, 100), HOST_ROOM),
    "a limit": ("0::/job\n", version_2("job", 512, 100), container(412, 512)),
    "cached files are room": ("0::/job\n", version_2("job", 512, 500, cached_mib=300), container(312, 512)),
    "a tighter parent": (
        "0::/pod/job\n",
        version_2("pod/job", 512, 9) | version_2("pod", 600, 550),
        container(50, 600),
    ),
    "a container that sees only its own group": ("0::/docker/abc\n", version_2(".", 256, 56), container(200, 256)),
    "version 1": ("5:cpu,cpuacct:/\n4:memory:/a:b\n0::/\n", version_1("a:b", 512, 212, 12), container(312, 512)),
    "version 1 without a limit": ("4:memory:/job\n", version_1("job", 1 << 43, 100), HOST_ROOM),
    "a sandbox without memory.stat": (
        "4:memory:/job\n",
        {path: text for path, text in version_1("job", 512, 100).items() if not path.endswith("stat")},
        container(412, 512),
    ),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_on_memory_is_found_and_named(tmp_path, membership, files, expected):
    for name, text in (HOST | files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == expected


@pytest.mark.parametrize("free", [0, 1])
def test_missing_descriptors_are_counted_exactly(free):
    with socket.socket() as lowest:
        limit = lowest.fileno() + free
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        require_descriptors(free)
        with pytest.raises(TransportError, match=f"used {limit - free} of its {limit} .* needs {free + 1} more"):
            require_descriptors(free + 1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
