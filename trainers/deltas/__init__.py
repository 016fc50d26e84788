"""The trainers' side of deltas and relays.

A route is cut into pieces, which are compared with a baseline once for each version (`scans`) and sent one by one, as
patches or dense (`streams`). `sync_async` scans before it returns where it can, and needs no snapshot then (`prescan`).
"""
