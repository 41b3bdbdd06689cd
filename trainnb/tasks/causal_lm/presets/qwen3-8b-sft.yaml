# Every weight of Qwen3-8B, tuned on chats: one node of eight 80 GB GPUs, with ZeRO-3.
task:
  kind: causal_lm
  max_length: 4096
model: Qwen/Qwen3-8B
architecture:
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  intermediate_size: 12288
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
nodes: 1
processes: 8
zero_stage: 3
precision: bf16
activation_checkpointing: true
global_batch_size: 128
micro_batch_size: auto
eval_batch_size: 4
tf32: true
loader_workers: auto
learning_rate: 1.0e-5
epochs: 2
log_every: 10
eval_every: 200
checkpoint_every: 200
optimizer:
  betas: [0.9, 0.95]
  weight_decay: 0.0
schedule:
  decay: cosine
  warmup_fraction: 0.03
