# Slurm, with a conda environment and compute nodes that have no internet.
format_version: 1
account: my-project
partition: gpu
time: 2-00:00:00
gpus_per_node: 8
cpus_per_node: 128
save_margin_seconds: 600  # longer than one update and one checkpoint
offline: true
setup:
  - source /path/to/miniforge/etc/profile.d/conda.sh
  - conda activate trainnb
python: python  # the one that the set-up has put on PATH
