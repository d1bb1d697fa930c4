# AV-HuBERT base, 103 M parameters. The rate and the layer drop are those of the released LRS3 model.
model:
  encoder: {frontend: audio-visual, frontend_width: 1536, norm_first: true}
  learning_rate: 5.0e-4
data: {batch_seconds: 1280, pack_seconds: 40, crop_seconds: 20, min_seconds: 0.2}
trainer: {max_steps: 400000}
