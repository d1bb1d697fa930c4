# A lip-reading model for an hour of video and a CPU. Chosen on GRID's training clips.
model:
  encoder:
    frontend: video
    frontend_width: 128
    frontend_grad_scale: 1
    resnet_width: 16
    resnet_blocks: 1
    video_shrink: 2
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
  objective: {head: linear, penalty_weight: 0}
  optimizer: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
  clip_norm: 1
data: {batch_seconds: 24, pack_seconds: 24, crop_seconds: 4, min_seconds: 1, mask_probability: 0.5, mask_span: 3}
trainer: {devices: 1, max_steps: 600, checkpoints: {every_minutes: 2}}
