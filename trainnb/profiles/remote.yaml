# A Slurm cluster that you reach by ssh, from a laptop. Every path here is the cluster's.
format_version: 1
login: me@login.hpc.example  # or a Host from ~/.ssh/config, with its jump host
remote_dir: /scratch/me/trainnb  # shared with the compute nodes
python: /scratch/me/venv/bin/python  # has trainnb's requirements; `trainnb doctor` says what it lacks
partition: gpu
time: 1-00:00:00
gpus_per_node: 4
cpus_per_node: 32
