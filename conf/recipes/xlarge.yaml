# HuBERT x-large, on layer 9 of a second-round base model given as --teacher.
size: xlarge
rounds:
  round1:
    targets: {features: teacher, layer: 9, clusters: 500}
