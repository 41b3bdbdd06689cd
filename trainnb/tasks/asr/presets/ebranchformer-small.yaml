# BUT Speech@FIT's small English E-Branchformer: 38.5M parameters, from scratch on 4 x 8 GPUs.
task:
  kind: asr
  vocab_size: 5000
  min_seconds: 0.2
  max_seconds: 20
  speeds: [0.9, 1.1]
  spec_augment: {from_step: 10000}
  ctc_weight: 0.3
  label_smoothing: 0.1
  mask_unknowns: true
  decoding: {num_beams: 1, ctc_weight: 0, max_length: 512}
architecture:
  model_type: ebranchformer
  hidden_size: 256
  num_attention_heads: 4
  conv_channels: 256
  encoder_layers: 12
  encoder_ffn_dim: 1024
  kernel_size: 31
  decoder_layers: 6
  decoder_ffn_dim: 2048
nodes: 4
processes: 8
precision: bf16
global_batch_size: 2048
micro_batch_size: auto
eval_batch_size: 8
epochs: 400
tf32: true
loader_workers: auto
learning_rate: 1e-3
optimizer: {weight_decay: 1e-6, max_grad_norm: 0.5}
schedule: {decay: linear, warmup_steps: 40000}
splits: {validation_fraction: 0.01}
log_every: 10
eval_every: epoch
checkpoint_every: epoch
checkpoints: {monitor: wer, patience: 10, keep_last: 5}
tracking: {predictions: 500}
