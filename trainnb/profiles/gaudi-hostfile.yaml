# Gaudi machines that reach each other by ssh. Untested on this hardware.
# Where the platform names a hostfile in OpenMPI's variables, leave `hostfile` out.
hostfile: /job/hostfile
launcher: deepspeed
ssh_timeout_seconds: 30
env:
  PT_HPU_LAZY_MODE: 1  # 0 for eager mode
