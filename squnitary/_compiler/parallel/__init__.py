"""Everything that knows of cores, threads and devices.

    cores            how many there are, and threads that keep JAX's settings
    rows             a query in pieces of rows, of a few sizes, on all cores
    meshes           a query among the caller's own meshes
    devices          arrays spread over a mesh
    passes           the loops that train a worker's share of a divided tree
    forests          one training step, as each worker takes it
    shares           the workers' weights, to and from the whole
    forest_mesh      that step under `shard_map`
    forest_threads   that step on threads

XLA spreads only large operations over a CPU's cores, and a sweep consists of small ones. Programs
that different threads or devices start do run side by side.
"""
