# AV-HuBERT's CTC settings for this amount of transcribed video. The batch is that of its released fine-tuning.
task: ctc
model: {learning_rate: 1.0e-3, freeze_share: 0, channel_mask_probability: 0}
data: {batch_seconds: 320, pack_seconds: 40, mask_probability: 0}
trainer: {max_steps: 100000, val_check_interval: 1000}
