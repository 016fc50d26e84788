"""Applies patches to a GPU's memory. The host has checked every address before a kernel sees it."""

from collections.abc import Sequence

import numpy as np

from weightsync._native import deltas as native
from weightsync.deltas.device import table
from weightsync.deltas.device.workspace import Workspace
from weightsync.deltas.pieces import Ints
from weightsync.engine.gpus import Device

# The workspace has the tasks, the list and the sums. Patches join a launch for as long as the worst one would fit.
MAX_TASKS = 2 * native.MAX_TASKS
LIST_AT = MAX_TASKS * native.TASK_BYTES
SUMS_AT = LIST_AT + 2 * native.MAX_LIST_BYTES
NBYTES = SUMS_AT + 8 * MAX_TASKS


class DevicePatcher:
    def __init__(self, device: Device, stretches: Ints) -> None:
        self._stretches, self._space = stretches, Workspace.of(device, NBYTES, NBYTES)
        self._space.launch("patch", 0, [0] * 3, table.PATCH_SETTINGS)

    def apply(self, patches: Sequence[bytes | memoryview]) -> None:
        space, done = self._space, 0
        while done < len(patches):
            with space.turn():
                agenda = native.Agenda(space.pinned[:LIST_AT], space.pinned[LIST_AT:SUMS_AT])
                while done < len(patches) and agenda.has_room:
                    agenda.add(self._stretches, patches[done])
                    done += 1
                space.upload(0, agenda.num_tasks * native.TASK_BYTES)
                space.upload(LIST_AT, agenda.list_bytes)
                arguments = [space.scratch + offset for offset in (0, LIST_AT, SUMS_AT)]
                space.launch("patch", agenda.num_tasks, arguments, table.PATCH_SETTINGS)
                space.download(SUMS_AT, 8 * agenda.num_tasks)
                agenda.check(space.pinned[SUMS_AT:][: 8 * agenda.num_tasks].view(np.uint64))
