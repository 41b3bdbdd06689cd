# Go on pretraining an encoder, on the text of a domain. Without `data` it trains on the embedded sample.
task: {kind: pretrain, next_sentence: false, max_length: 128}
model: FacebookAI/roberta-base
sample: true
global_batch_size: 32
tf32: true
loader_workers: auto
learning_rate: 5e-5
epochs: 1
optimizer: {betas: [0.9, 0.98], epsilon: 1.0e-6}
schedule: {decay: linear, warmup_fraction: 0.06}
