"""The dry run: what a sync would move and how long it would take, without weights, GPUs or Ray.

A model is built on the meta device (`skeleton`), where each tensor learns how it may be cut (`cuts`). A `mesh` of ranks
then gives every rank a manifest (`manifests`). Those, or a `live` channel's, go to the planner that a real sync uses,
and its traffic becomes a `forecast`, with its `timing` simulated on the `links`, and the work on any `deltas`. That is
shown as `text` or `plot`.
"""
