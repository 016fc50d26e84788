"""The channel protocol, as state machines with no I/O and no clock of their own.

Every rank runs a machine for itself, and rank 0 of each group also runs the group's lead:

    TrainerRank  --Progress-->      TrainerLead  --Request-->  ReplicaLead  --Order-->   ReplicaRank
                 <--Round, Write--               <--Reply----               <--Status--

A message is not an event but the whole of what its sender has to say to its addressee. It is sent when it changes, and
again as the heartbeat. So messages may be lost, repeated or reordered, and no machine keeps a queue or retries.

A `Node` runs one process's machines, and carries their mail. What a machine needs done, it asks of a
`Coordinator`, a `Writer`, a `Spare` or a `Finder`, which the two sides provide, and which the tests simulate.
"""
