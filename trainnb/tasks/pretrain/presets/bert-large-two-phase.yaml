# NVIDIA's BERT-large (336M parameters) on 32 GPUs. `data` is raw text, or a folder that holds the shards of both lengths.
task:
  kind: pretrain
  max_length: 128
  max_predictions: 20
architecture:
  model_type: bert
  vocab_size: 30528  # 30522, padded to a multiple of 8
  num_hidden_layers: 24
  hidden_size: 1024
  num_attention_heads: 16
  intermediate_size: 4096
  max_position_embeddings: 512
nodes: 4
processes: 8
precision: fp16
reduce_precision: fp16
global_batch_size: 65536
micro_batch_size: auto
tf32: true
loader_workers: auto
learning_rate: 6.0e-3
max_steps: 7038
seed: 42
max_eval_examples: 10000
eval_every: 500
checkpoint_every: 2500
dllogger: true
splits:
  validation_fraction: 0.001
optimizer:
  name: lamb
  epsilon: 1.0e-6
schedule:
  decay: sqrt
  warmup_fraction: 0.2843
loss_scale:
  initial_power: 20
checkpoints:
  keep_last: 3
later_phases:
  - task.max_length: 512
    task.max_predictions: 80
    global_batch_size: 32768
    learning_rate: 4.0e-3
    max_steps: 1563
    schedule.warmup_fraction: 0.128
    checkpoint_every: 1000
