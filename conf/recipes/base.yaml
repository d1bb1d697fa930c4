# The paper's two rounds for HuBERT base.
size: base
rounds:
  round1:
    targets: {features: mfcc, clusters: 100}
    trainer: {max_steps: 250000}
  round2:
    targets: {features: round1, layer: 6, clusters: 500}
    trainer: {max_steps: 400000}
scored:
  final: {features: round2, layer: 9, clusters: 500}
