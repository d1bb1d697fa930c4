# About an hour of audio in all, which takes minutes on a CPU. It ranks models, and gives no figure for a paper.
phones:
  task: ctc-probe
  model: {learning_rates: [3.0e-2, 1.0e-2, 3.0e-3, 1.0e-3], normalize_layers: true}
  data: {symbols: phones, batch_seconds: 20, pack_seconds: 20, both_probability: 1}
  trainer: {devices: 1, max_steps: 200, val_check_interval: 100, log_every_n_steps: 10}
asr: # with the linear head, as LSTMs learn too slowly for so few updates
  task: ctc-probe
  model: {learning_rates: [3.0e-2, 1.0e-2, 3.0e-3, 1.0e-3], normalize_layers: true}
  data: {fold_case: true, drop_punctuation: true, batch_seconds: 20, pack_seconds: 20, both_probability: 1}
  trainer: {devices: 1, max_steps: 200, val_check_interval: 100, log_every_n_steps: 10}
speaker:
  task: speaker-probe
  model: {learning_rates: [3.0e-2, 1.0e-2, 3.0e-3, 1.0e-3], normalize_layers: true}
  data: {crop_seconds: 2, batch_seconds: 20, pack_seconds: 20, both_probability: 1}
  trainer: {devices: 1, max_steps: 200, val_check_interval: 100, log_every_n_steps: 10}
