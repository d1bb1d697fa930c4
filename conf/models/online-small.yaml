task: online
model:
  encoder:
    frontend: filterbank
    frontend_width: 80
    frequency_warp: 0.25
    projection_norm: false
    mixing: convolution
    width: 192
    layers: 8
    ffn_width: 384
    norm_first: true
    position_kernel: 3
    position_groups: 1
    input_dropout: 0
    dropout: 0.1
    layer_drop: 0
  heads: per-layer
  codebooks: 3
  codewords: 100
  teacher: {decay: 0.99, final_decay: 0.999, ramp: linear, ramp_share: 0.5}
  freeze_share: 1
  optimizer: muon
  learning_rate: 4.0e-3
  weight_decay: 0.1
  clip_norm: 1
data:
  batch_seconds: 40
  pack_seconds: 40
  crop_seconds: 8
  min_seconds: 1
  mask_probability: 0.7
  mask_span: 5
trainer: {devices: 1, max_steps: 700, val_check_interval: 1000, checkpoints: {every_minutes: 2}}
