# The paper's product quantisation: three MFCC frames joined, with a codebook for each order of difference.
size: base
rounds:
  round1:
    targets:
      - {features: mfcc-static, clusters: 100}
      - {features: mfcc-delta, clusters: 100}
      - {features: mfcc-delta-delta, clusters: 100}
    trainer: {max_steps: 100000}
scored:
  final: {features: round1, layer: 6, clusters: 500}
