# A small chat model with LoRA, on a laptop. Without `data` it trains on the embedded sample.
task:
  kind: causal_lm
  generate_examples: 4
  max_new_tokens: 48
model: HuggingFaceTB/SmolLM2-135M-Instruct
sample: true
lora:
  rank: 16
  alpha: 32
global_batch_size: 8
eval_batch_size: 8
tf32: true
loader_workers: auto
learning_rate: 1.0e-3
epochs: 1
eval_every: 0
schedule:
  decay: linear
optimizer:
  weight_decay: 0.0
