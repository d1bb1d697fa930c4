# For an hour of speech or less, before fine-tuning with the preset small-minutes. Long masks help recognition.
size: small-conv
model:
  encoder: {joined_frames: 4, frontend_width: 160}
  learning_rate: 4.0e-3
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 500, sample: 1, iterations: 10}
    data: {mask_span: 2}
    trainer: {max_steps: 1500}
  round2:
    targets: {features: round1, layer: 10, standardize: true, clusters: 100, sample: 1, iterations: 10}
    model: {init_from: round1}
    data: {mask_span: 4}
    trainer: {max_steps: 800}
  round3:
    targets: {features: round2, layer: 10, standardize: true, clusters: 300, sample: 1, iterations: 10}
    model: {init_from: round2}
    data: {mask_span: 6}
    trainer: {max_steps: 900}
  round4:
    targets: {features: round3, layer: 10, standardize: true, clusters: 300, sample: 1, iterations: 10}
    model: {init_from: round3, learning_rate: 3.0e-3}
    data: {mask_span: 6}
    trainer: {max_steps: 1000}
