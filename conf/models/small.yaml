# A filterbank model for a few hours of audio and a CPU.
model:
  encoder:
    frontend: filterbank
    frontend_width: 80
    projection_norm: false
    width: 192
    layers: 4
    heads: 3
    ffn_width: 768
    position_kernel: 32
    position_groups: 12
    input_dropout: 0
    dropout: 0
    attention_dropout: 0
    layer_drop: 0
  objective: {head: linear, penalty_weight: 0}
  learning_rate: 2.0e-3
  clip_norm: 1
data:
  batch_seconds: 40
  pack_seconds: 40
  crop_seconds: 4
  min_seconds: 1
  mask_probability: 0.32
  mask_span: 4
trainer: {max_steps: 2000, val_check_interval: 1000, checkpoints: {every_minutes: 2}}
