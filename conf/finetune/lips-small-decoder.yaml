# The `visual-small` and `av-small` models on a CPU, with a decoder. Chosen on GRID's training clips.
task: decoder
model:
  decoder: {layers: 2, width: 128, heads: 2, ffn_width: 384}
  optimizer: muon
  learning_rate: 6.0e-3
  warmup_share: 0.1
  hold_share: 0.4
  weight_decay: 0.1
  freeze_share: 0
  regularisation: {ffn_dropout: 0, layer_drop: 0}
  clip_norm: 50
data: {batch_seconds: 24, pack_seconds: 24, mask_probability: 0.1, mask_span: 2}
trainer: {devices: 1, max_steps: 1000, val_check_interval: 250, checkpoints: {every_minutes: 2}}
