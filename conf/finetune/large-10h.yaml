# wav2vec 2.0's settings for this amount of transcribed speech, which HuBERT's paper starts from.
task: ctc
model:
  learning_rate: 1.0e-4
  freeze_share: 0.5 # 10,000 updates
  channel_mask_probability: 0.25
  regularisation: {layer_drop: 0.1}
data: {batch_seconds: 1600, pack_seconds: 50, mask_probability: 0.75}
trainer: {max_steps: 20000, val_check_interval: 1000}
