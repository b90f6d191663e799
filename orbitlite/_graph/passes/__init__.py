"""The graph passes, in the order in which they run. To add one, write a `Pass` and list it here."""

from orbitlite._graph.passes import cpu_ops, draws, interface, mesh_ops, recompute

PASSES: list[interface.Pass] = [
    cpu_ops.CpuOps(),
    mesh_ops.MeshOps(),
    draws.MicrobatchDraws(),
    recompute.Recompute(),
]
