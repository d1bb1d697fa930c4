# One round, for runs that differ in a setting. Give the first of them audio, and the others --targets FIRST/round1.
size: base
rounds:
  round1:
    targets: {features: mfcc, clusters: 100}
scored:
  final: {features: round1, layer: best, standardize: true, clusters: 100, sample: 1}
