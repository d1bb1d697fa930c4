# HuBERT large, on layer 9 of a second-round base model given as --teacher.
size: large
rounds:
  round1:
    targets: {features: teacher, layer: 9, clusters: 500}
