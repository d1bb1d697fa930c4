# A small-hour model and minutes of transcripts. The head learns first, or the encoder memorises wrong alignments.
task: ctc
model:
  optimizer: muon
  learning_rate: 3.0e-3
  head_rate_scale: 10
  freeze_share: 0.125 # 150 updates
  weight_decay: 0.1
  channel_mask_probability: 0.4
  channel_mask_span: 8
  regularisation: {dropout: 0.1, ffn_dropout: 0.1, layer_drop: 0, frequency_warp: 0.15}
  clip_norm: 50
data: {batch_seconds: 20, pack_seconds: 20, mask_probability: 0.5, mask_span: 1}
trainer: {devices: 1, max_steps: 1200, val_check_interval: 600, checkpoints: {every_minutes: 2}}
