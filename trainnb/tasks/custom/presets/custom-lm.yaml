# For the example in recipes/custom_task.ipynb: a small causal language model, on a laptop.
task: {kind: custom}
model: distilbert/distilgpt2
sample: true
global_batch_size: 8
tf32: true
loader_workers: auto
learning_rate: 1e-4
epochs: 4
schedule: {decay: linear, warmup_fraction: 0.1}
