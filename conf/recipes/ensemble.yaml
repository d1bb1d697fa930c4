# The paper's cluster ensemble: three MFCC codebooks predicted at once, for the length of its ablations.
size: base
rounds:
  round1:
    targets:
      - {features: mfcc, clusters: 50}
      - {features: mfcc, clusters: 100}
      - {features: mfcc, clusters: 500}
    trainer: {max_steps: 100000}
scored:
  final: {features: round1, layer: 6, clusters: 500}
