# Online clustering for a few hours of audio and a CPU. docs/online.md says why it differs from the papers.
task: online
model:
  encoder:
    frontend: mfcc
    frontend_width: 26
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
  heads: last
  codebooks: 1
  codewords: 512
  restart_codewords: true
  teacher: {ramp_share: 0.1}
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
  evaluation: {crop_seconds: 4, mask_probability: 0.6, mask_span: 4} # the same in all the small audio sizes
trainer: {devices: 1, max_steps: 7000, val_check_interval: 1000, checkpoints: {every_minutes: 2}}
