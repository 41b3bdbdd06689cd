# A two-layer BERT from scratch, on a laptop. The vocabulary's size follows from the tokenizer.
task:
  kind: pretrain
  max_length: 64
  vocab_size: 4096
sample: true
architecture:
  model_type: bert
  num_hidden_layers: 2
  hidden_size: 128
  num_attention_heads: 2
  intermediate_size: 512
  max_position_embeddings: 512
  attention_probs_dropout_prob: 0.0
global_batch_size: 64
tf32: true
loader_workers: auto
learning_rate: 1.0e-2
max_steps: 1000
eval_every: 250
optimizer:
  name: lamb
  epsilon: 1.0e-6
schedule:
  warmup_fraction: 0.05
  hold_fraction: 0.25
