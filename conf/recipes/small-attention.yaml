# Two rounds of a small transformer on a few hours of speech, on two CPU cores.
size: small
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 100, sample: 1}
  round2:
    targets: {features: round1, layer: 3, standardize: true, clusters: 100, sample: 1}
    model: {init_from: round1}
scored:
  final: {features: round2, layer: 3, standardize: true, clusters: 100, sample: 1}
  plain-mfcc: {features: mfcc, clusters: 100, sample: 1}
