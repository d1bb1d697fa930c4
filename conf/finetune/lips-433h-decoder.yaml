# AV-HuBERT's settings for a base model that was pre-trained on LRS3, and 433 hours of transcribed video.
task: decoder
model:
  freeze_share: 0.5
data: {batch_seconds: 320, pack_seconds: 40, fold_case: true}
trainer: {max_steps: 120000, val_check_interval: 1000}
