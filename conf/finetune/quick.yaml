# A base-size model on a CPU, for a small vocabulary. The head learns first, and fast.
task: ctc
model:
  learning_rate: 3.0e-5
  head_rate_scale: 300
  freeze_share: 0.47 # 70 updates
  channel_mask_probability: 0
  regularisation: {layer_drop: 0}
  clip_norm: 100
data: {batch_seconds: 20, pack_seconds: 20, mask_probability: 0}
trainer: {devices: 1, max_steps: 150, log_every_n_steps: 10, checkpoints: {every_minutes: 5}}
