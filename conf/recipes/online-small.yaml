size: online-small
rounds:
  round1: {}
scored:
  own: {features: round1, layer: 6, quantizer: learned}
  own8: {features: round1, layer: 8, quantizer: learned}
  final: {features: round1, layer: 8, standardize: true, clusters: 100, sample: 0.2, iterations: 10}
