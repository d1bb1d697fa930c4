# AV-HuBERT base with the lips alone, and the paper's linear head.
model:
  encoder: {frontend: video, frontend_width: 768, norm_first: true}
  objective: {head: linear}
  learning_rate: 5.0e-4
data:
  batch_seconds: 1280
  pack_seconds: 40
  crop_seconds: 20
  min_seconds: 0.2
  evaluation: {mask_probability: 0.3, mask_span: 5} # as in av-base
trainer: {max_steps: 400000}
