# A base-size model on a CPU, for a small vocabulary.
task: ctc
model:
  learning_rate: 2.0e-4
  freeze_steps: 0
  channel_mask_probability: 0
  clip_norm: 100
data: {batch_seconds: 20, pack_seconds: 20, mask_probability: 0.2}
trainer: {devices: 1, max_steps: 300, val_check_interval: 300, log_every_n_steps: 20, checkpoints: {every_minutes: 5}}
