# AV-HuBERT base, 103 M parameters. The rate and the layer drop are those of the released LRS3 model.
model:
  encoder: {frontend: audio-visual, frontend_width: 1536, norm_first: true}
  learning_rate: 5.0e-4
data:
  batch_seconds: 1280
  pack_seconds: 40
  crop_seconds: 20
  min_seconds: 0.2
  evaluation: {mask_probability: 0.3, mask_span: 5} # the video's own masks, which hide both streams here
trainer: {max_steps: 400000}
