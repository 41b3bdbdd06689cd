# BERT-base for named entities in English, for a laptop. Without `data` it trains on the embedded sample.
task: {kind: tagging}
model: google-bert/bert-base-cased
sample: true
global_batch_size: 16
tf32: true
loader_workers: auto
learning_rate: 5e-5
epochs: 5
schedule: {decay: linear, warmup_fraction: 0.1}
checkpoints: {monitor: f1}
