# BERT-base on TNEWS, for a laptop. Without `data` it trains on the embedded sample.
task: {kind: classify}
model: google-bert/bert-base-chinese
sample: true
global_batch_size: 32
tf32: true
loader_workers: auto
learning_rate: 5e-5
epochs: 3
schedule: {decay: linear, warmup_fraction: 0.1}
checkpoints: {monitor: accuracy}
