# A 1.8M-parameter E-Branchformer that learns a small vocabulary on a laptop in minutes.
task:
  kind: asr
  vocab_size: 256
  max_seconds: 20
  length_pool_batches: 4
  spec_augment: {from_step: 100, time_warp_frames: 2, frequency_mask_bins: 10, time_masks: 2}
  decoding: {num_beams: 3, ctc_weight: 0.3}
architecture:
  model_type: ebranchformer
  feature_norm: together
  hidden_size: 128
  num_attention_heads: 4
  conv_channels: 32
  encoder_layers: 3
  encoder_ffn_dim: 384
  kernel_size: 15
  decoder_layers: 2
  decoder_ffn_dim: 384
sample: true
global_batch_size: 32
epochs: 15
tf32: true
loader_workers: auto
learning_rate: 1.5e-3
schedule: {decay: linear, warmup_fraction: 0.1}
checkpoints: {monitor: wer}
