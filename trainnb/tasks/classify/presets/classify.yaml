# A six-layer BERT for English text, for a laptop. Without `data` it trains on the embedded sample of reviews.
task: {kind: classify, max_length: 256, length_pool_batches: 50, split_special_tokens: true}
model: sentence-transformers/all-MiniLM-L6-v2
sample: true
global_batch_size: 16
tf32: true
loader_workers: auto
learning_rate: 1e-4
epochs: 5
schedule: {decay: linear, warmup_fraction: 0.1}
checkpoints: {monitor: accuracy}
