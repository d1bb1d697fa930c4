# One round of online clustering on a few hours of speech, on two CPU cores. It needs no labels.
size: online-small
rounds:
  round1: {}
scored:
  own: {features: round1, layer: 8, quantizer: learned}
  final: {features: round1, layer: 8, standardize: true, clusters: 100, sample: 1}
  plain-mfcc: {features: mfcc, clusters: 100, sample: 1}
