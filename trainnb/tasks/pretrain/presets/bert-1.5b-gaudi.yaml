# Habana's BERT with 1.53B parameters on 32 Gaudi devices. `data` is raw text or a folder of shards.
task:
  kind: pretrain
  max_length: 128
  max_predictions: 20
architecture:
  model_type: bert
  vocab_size: 30528  # 30522, padded to a multiple of 8
  num_hidden_layers: 48
  hidden_size: 1600
  num_attention_heads: 25
  intermediate_size: 6400
  max_position_embeddings: 512
  layer_norm_large_model: true
nodes: 4
processes: 8
device: hpu
precision: bf16
zero_stage: 1
global_batch_size: 12288
micro_batch_size: 8
tf32: true
loader_workers: auto
learning_rate: 1.5e-3
max_steps: 155000
seed: 12439
max_eval_examples: 10000
eval_every: 5000
checkpoint_every: 5000
dllogger: true
splits:
  validation_fraction: 0.001
optimizer:
  name: lamb
  epsilon: 1.0e-6
schedule:
  decay: linear
  warmup_fraction: 0.05
  hold_fraction: 0.25
