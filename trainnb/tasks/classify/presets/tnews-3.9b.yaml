# Fengshenbang's 3.9B MegatronBERT on TNEWS: four GPUs, ZeRO-3 with CPU offload.
task: {kind: classify, max_length: 128}
model: IDEA-CCNL/Erlangshen-MegatronBert-3.9B-Chinese
architecture:
  model_type: megatron-bert
  num_hidden_layers: 48
  hidden_size: 2560
  num_attention_heads: 40
  intermediate_size: 10240
  vocab_size: 21248
  max_position_embeddings: 512
nodes: 1
processes: 4
zero_stage: 3
deepspeed: {offload_optimizer: true, offload_parameters: true}
precision: fp16
global_batch_size: 64
micro_batch_size: auto
eval_batch_size: 56
epochs: 7
tf32: true
loader_workers: auto
learning_rate: 1e-5
optimizer: {betas: [0.9, 0.95], epsilon: 1e-8, weight_decay: 0.01, decay_all: true, max_grad_norm: 1.0}
schedule: {decay: none, warmup_steps: 400, start_rate: 5e-8}
log_every: 10
eval_every: 100
checkpoint_every: 200
checkpoints: {monitor: accuracy, keep_best: 3}
