# DinoSR: SpidR's encoder and batch, with layer drop, every head on the last layer, and a teacher that slows linearly.
task: online
model:
  encoder:
    conv_norm: layer
    standardize_audio: true
    frontend_grad_scale: 1
    position_layers: 5
    position_kernel: 19
    input_dropout: 0
  heads: last
  teacher: {ramp: linear, final_decay: 0.9999, ramp_share: 0.075}
  optimizer: {class_path: adam, init_args: {betas: [0.9, 0.98]}}
data: {batch_seconds: 3800, pack_seconds: 118.75, crop_seconds: 20}
trainer: {max_steps: 400000}
