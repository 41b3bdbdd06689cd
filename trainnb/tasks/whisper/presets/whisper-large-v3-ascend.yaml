# Whisper large-v3 on Common Voice Hindi, on one node of eight Ascend NPUs, as in MindSpeed-MM's example.
task:
  kind: whisper
  language: hindi
model: openai/whisper-large-v3
architecture:
  model_type: whisper
  d_model: 1280
  encoder_layers: 32
  encoder_attention_heads: 20
  encoder_ffn_dim: 5120
  decoder_layers: 32
  decoder_attention_heads: 20
  decoder_ffn_dim: 5120
  num_mel_bins: 128
  max_source_positions: 1500
  max_target_positions: 448
  vocab_size: 51866
splits:
  train: train+validation
device: npu
nodes: 1
processes: 8
global_batch_size: 64
micro_batch_size: 8
eval_batch_size: 8
precision: bf16
zero_stage: 1
deepspeed:
  extra:
    zero_optimization:
      overlap_comm: true
tf32: true
loader_workers: auto
learning_rate: 1.0e-5
max_steps: 300
seed: 1234
eval_every: 0
schedule:
  decay: linear
optimizer:
  weight_decay: 0.0
