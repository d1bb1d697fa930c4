# wav2vec 2.0's settings for this amount of transcribed speech, which HuBERT's paper starts from.
task: ctc
model:
  learning_rate: 1.0e-4
  freeze_share: 0
  channel_mask_probability: 0.1
  regularisation: {layer_drop: 0.1}
data: {batch_seconds: 1600, pack_seconds: 200, mask_probability: 0.5}
trainer: {max_steps: 320000, val_check_interval: 1000}
