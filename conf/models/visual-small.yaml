# A lip-reading model for an hour of video and a CPU. Chosen on GRID's training clips.
model:
  encoder:
    frontend: video
    frontend_width: 128
    frontend_grad_scale: 1
    resnet_width: 16
    resnet_blocks: 1
    video_shrink: 4
    subtract_still: true
    width: 128
    layers: 3
    heads: 2
    ffn_width: 384
    norm_first: true
    position_kernel: 9
    position_groups: 1
    input_dropout: 0
    dropout: 0
    attention_dropout: 0
    layer_drop: 0
  objective: {head: linear, unmasked_weight: 1, penalty_weight: 0}
  optimizer: muon
  learning_rate: 6.0e-3
  weight_decay: 0.1
  clip_norm: 1
data:
  batch_seconds: 24
  pack_seconds: 24
  crop_seconds: 4
  min_seconds: 1
  mask_probability: 0.4
  mask_span: 3
  evaluation: {crop_seconds: 4, mask_probability: 0.4, mask_span: 3}
trainer: {devices: 1, max_steps: 700, checkpoints: {every_minutes: 2}}
