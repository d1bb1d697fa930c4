# SUPERB's settings, for a GPU. Its batches are 32 utterances, which is about this much of its audio.
phones:
  task: ctc-probe
  model: {learning_rates: [1.0e-1, 1.0e-2, 1.0e-3, 1.0e-4], projection_width: 256} # its default is 1e-2
  data: {symbols: phones, batch_seconds: 400, pack_seconds: 50, both_probability: 1}
  trainer: {max_steps: 100000, val_check_interval: 1000}
asr:
  task: ctc-probe
  model:
    learning_rates: [1.0e-3, 3.0e-4, 1.0e-4] # its default is 1e-4. Each of these heads costs as much as a base encoder
    projection_width: 1024
    lstm_layers: 2
    lstm_width: 1024
    dropout: 0.2
    augment: {warp_frames: 5, time_masks: 2, time_mask_frames: 40, channel_masks: 4, channel_mask_width: 50}
  data: {fold_case: true, drop_punctuation: true, batch_seconds: 400, pack_seconds: 50, both_probability: 1}
  trainer: {max_steps: 200000, val_check_interval: 2000}
speaker:
  task: speaker-probe
  model: {learning_rates: [1.0e-1, 1.0e-2, 1.0e-3, 1.0e-4], projection_width: 256} # its default is 1e-4
  data: {crop_seconds: 8, batch_seconds: 208, pack_seconds: 26, both_probability: 1}
  trainer: {max_steps: 200000, val_check_interval: 4000}
