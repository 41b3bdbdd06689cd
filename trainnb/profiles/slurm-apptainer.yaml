# Slurm, with the workers in an Apptainer or Singularity image. `trainnb site image` gives a definition for one.
format_version: 1
time: 12:00:00
gpus_per_node: 4
cpus_per_node: 64
memory_per_cpu: 8G
mail_type: END,FAIL
container:
  runtime: apptainer  # or singularity
  image: /path/to/trainnb.sif
  binds: []  # the run directory, data, model and caches are mounted without being listed
