# Three rounds on a few hours of speech, on two CPU cores. MFCC units are best many, and the model's own few.
size: small-conv
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 1000, sample: 2, iterations: 10}
    model: {learning_rate: 4.0e-3}
    data: {mask_span: 4}
    trainer: {max_steps: 5200}
  round2:
    targets: {features: round1, layer: 10, standardize: true, clusters: 200, sample: 1, iterations: 10}
    model: {init_from: round1}
    trainer: {max_steps: 2400}
  round3:
    targets: {features: round2, layer: 10, standardize: true, clusters: 200, sample: 1, iterations: 10}
    model: {init_from: round2}
    trainer: {max_steps: 2400}
scored:
  final: {features: round3, layer: 10, standardize: true, clusters: 100, sample: 1}
  plain-mfcc: {features: mfcc, clusters: 100, sample: 1}
