# AV-HuBERT's settings for a large model that was pre-trained on LRS3, and 30 hours of transcribed video.
task: decoder
model:
  decoder: {layers: 9, width: 1024, heads: 8, ffn_width: 4096}
  freeze_share: 0.8
data: {batch_seconds: 320, pack_seconds: 40, fold_case: true}
trainer: {max_steps: 18000, val_check_interval: 1000}
