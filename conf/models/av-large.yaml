# AV-HuBERT large, 325 M parameters.
model:
  encoder:
    frontend: audio-visual
    frontend_width: 2048
    width: 1024
    layers: 24
    heads: 16
    ffn_width: 4096
    norm_first: true
  objective: {unmasked_weight: 1}
  learning_rate: 2.0e-3
data:
  batch_seconds: 2560
  pack_seconds: 40
  crop_seconds: 16
  min_seconds: 0.2
  evaluation: {mask_probability: 0.3, mask_span: 5} # the video's own masks, which hide both streams here
trainer: {max_steps: 600000}
