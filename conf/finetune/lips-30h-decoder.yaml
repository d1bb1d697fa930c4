# AV-HuBERT's settings for a base model that was pre-trained on LRS3, and 30 hours of transcribed video.
task: decoder
model:
  freeze_share: 1
data: {batch_seconds: 320, pack_seconds: 40, fold_case: true}
trainer: {max_steps: 30000, val_check_interval: 1000}
