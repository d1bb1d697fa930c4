# For a few hours of audio and a CPU. With so little, convolutions find better units than attention.
model:
  encoder:
    frontend: filterbank
    frontend_width: 80
    frequency_warp: 0.25
    projection_norm: false
    mixing: convolution
    width: 192
    layers: 10
    ffn_width: 384
    norm_first: true
    position_kernel: 3
    position_groups: 1
    input_dropout: 0
    dropout: 0.1
    layer_drop: 0
  objective: {head: linear, penalty_weight: 0}
  optimizer: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
  clip_norm: 1
data:
  batch_seconds: 40
  pack_seconds: 40
  crop_seconds: 8
  min_seconds: 1
  mask_probability: 0.7
  mask_span: 7
  evaluation: {crop_seconds: 4, mask_probability: 0.6, mask_span: 4} # the same in all the small audio sizes
trainer: {devices: 1, max_steps: 2000, val_check_interval: 1000, checkpoints: {every_minutes: 2}}
