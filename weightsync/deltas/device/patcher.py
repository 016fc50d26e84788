"""Applies patches to a GPU's memory. The host checks the boxes and finds the blocks, and a kernel decodes those."""

from collections.abc import Sequence

from weightsync._native import deltas as native
from weightsync.deltas.device import kernel, table
from weightsync.deltas.device.workspace import Workspace
from weightsync.engine.gpus import Device
from weightsync.manifest import Ints

# The workspace has the tasks, the list and the results. Patches join a launch for as long as the worst one would fit.
MAX_TASKS = 4 * native.MAX_TASKS
LIST_AT = MAX_TASKS * native.TASK_BYTES
RESULTS_AT = LIST_AT + 2 * native.MAX_LIST_BYTES
NBYTES = RESULTS_AT + MAX_TASKS * native.RESULT_BYTES


class DevicePatcher:
    def __init__(self, device: Device, stretches: Ints) -> None:
        self._stretches, self._space = stretches, Workspace.of(device, NBYTES, NBYTES)
        self._space.launch(kernel.patch, 0, [0] * 3, table.PATCH_SETTINGS)

    def apply(self, patches: Sequence[bytes | memoryview]) -> None:
        space, done = self._space, 0
        while done < len(patches):
            with space.turn():
                agenda = native.Agenda(space.pinned[:LIST_AT], space.pinned[LIST_AT:RESULTS_AT])
                while done < len(patches) and agenda.has_room:
                    agenda.add(self._stretches, patches[done])
                    done += 1
                space.upload(0, agenda.num_tasks * native.TASK_BYTES)
                space.upload(LIST_AT, agenda.list_bytes)
                arguments = [space.scratch + offset for offset in (0, LIST_AT, RESULTS_AT)]
                space.launch(kernel.patch, agenda.num_tasks, arguments, table.PATCH_SETTINGS)
                space.download(RESULTS_AT, agenda.num_tasks * native.RESULT_BYTES)
                agenda.check(space.pinned[RESULTS_AT:])
