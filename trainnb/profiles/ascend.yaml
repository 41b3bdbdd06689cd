# One Ascend machine, without a scheduler. Untested on this hardware.
# For several, add a hostfile; or start the recipe on each, with NODE_RANK, NNODES and MASTER_ADDR set.
format_version: 1
scheduler: none
setup:
  - source /usr/local/Ascend/cann/set_env.sh  # or ascend-toolkit/set_env.sh, by CANN's release
env:
  ASCEND_SLOG_PRINT_TO_STDOUT: 0
  ASCEND_GLOBAL_LOG_LEVEL: 3  # errors only
  TASK_QUEUE_ENABLE: 2
  COMBINED_ENABLE: 1
  CPU_AFFINITY_CONF: 1  # torch_npu binds the cores, so `binding` stays off
  HCCL_CONNECT_TIMEOUT: 1200
