# Fine-tunes the smallest Whisper on a laptop.
task:
  kind: whisper
sample: true
model: openai/whisper-tiny
global_batch_size: 8
eval_batch_size: 16
tf32: true
loader_workers: auto
learning_rate: 5.0e-5
epochs: 1
eval_every: 0
schedule:
  decay: linear
  warmup_fraction: 0.1
optimizer:
  weight_decay: 0.0
