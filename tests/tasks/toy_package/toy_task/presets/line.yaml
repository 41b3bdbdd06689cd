task:
  kind: line
architecture: {}  # The task builds its own model.
sample: true
global_batch_size: 11
learning_rate: 0.3
max_steps: 80
eval_every: 0
