# A filterbank model for a few hours of audio and a CPU. Chosen on LibriSpeech: see docs/figures.md.
model:
  encoder:
    frontend: filterbank
    frontend_width: 64
    projection_norm: false
    width: 128
    layers: 4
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
  learning_rate: 1.0e-3
  weight_decay: 0.3
  clip_norm: 1
data:
  batch_seconds: 30
  pack_seconds: 30
  crop_seconds: 4
  min_seconds: 1
  mask_probability: 0.6
  mask_span: 3
  evaluation: {crop_seconds: 4, mask_probability: 0.6, mask_span: 4} # the same in all the small audio sizes
trainer: {devices: 1, max_steps: 2500, val_check_interval: 1250, checkpoints: {every_minutes: 2}}
