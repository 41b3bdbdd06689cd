# A two-layer Llama from scratch on raw text, on a laptop. Its tokenizer is trained on the same text.
task:
  kind: causal_lm
  max_length: 128
sample: true
architecture:
  model_type: llama
  num_hidden_layers: 2
  hidden_size: 128
  num_attention_heads: 4
  num_key_value_heads: 2
  intermediate_size: 384
  max_position_embeddings: 1024
  vocab_size: 2048
  tie_word_embeddings: true
global_batch_size: 16
tf32: true
loader_workers: auto
learning_rate: 3.0e-3
max_steps: 300
eval_every: 100
optimizer:
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule:
  decay: cosine
  warmup_fraction: 0.05
