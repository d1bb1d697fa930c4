# SpidR's encoder and batch, for the task `online`, whose defaults are SpidR's too.
task: online
model:
  encoder:
    conv_norm: layer
    standardize_audio: true
    frontend_grad_scale: 1
    position_layers: 5
    position_kernel: 19
    input_dropout: 0
    layer_drop: 0
data: {batch_seconds: 3800, pack_seconds: 118.75, crop_seconds: 20}
trainer: {max_steps: 400000}
