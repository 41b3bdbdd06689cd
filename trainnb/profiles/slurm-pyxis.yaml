# Slurm with Pyxis and whole nodes, as on DGX systems. Untested on such a system.
format_version: 1
time: 4:00:00
gpus_per_node: 8
exclusive: true
memory: 0  # all of it
binding: numa
node_local: [/raid]  # each node's own copy of the data
container:
  runtime: pyxis
  image: /path/to/trainnb.sqsh  # or REGISTRY#IMAGE:TAG
