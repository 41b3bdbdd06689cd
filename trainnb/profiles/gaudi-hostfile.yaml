# Gaudi machines that reach each other by ssh. Untested on this hardware.
# Where the platform names a hostfile in OpenMPI's variables, leave `hostfile` out.
format_version: 1
hostfile: /job/hostfile
launcher: deepspeed
ssh_timeout_seconds: 30
env:
  PT_HPU_LAZY_MODE: 1  # Intel's legacy mode, which needs its fork of torch; 0 for eager mode, its default now
