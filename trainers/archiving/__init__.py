"""`Sender(archive=...)`: each rank uploads its own share of a version in the background, and rank 0 commits it.

After a sync, a rank copies its share to the host (`snapshots`). Rank 0 orders its newest version whenever no other is
on its way (`lead`), each rank uploads it and reports (`uploader`), and both repeat what they last said
(`messages`).
"""

from weightsync.trainers.archiving.archiver import Archiver, Destination

__all__ = ["Archiver", "Destination"]
