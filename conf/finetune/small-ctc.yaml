# The `small` model on a CPU.
task: ctc
model:
  learning_rate: 2.0e-3
  freeze_share: 0
  channel_mask_probability: 0.1
  channel_mask_span: 8
  regularisation: {ffn_dropout: 0.1, layer_drop: 0}
  clip_norm: 50
data: {batch_seconds: 40, pack_seconds: 40, mask_probability: 0.15, mask_span: 4}
trainer: {devices: 1, max_steps: 1000, val_check_interval: 500, checkpoints: {every_minutes: 2}}
