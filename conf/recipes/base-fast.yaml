# The paper's two rounds with Fast-HuBERT's front end and head: an 80-bin filterbank at 20 ms, and a linear softmax.
size: base
model:
  encoder: {frontend: filterbank, frontend_width: 160}
  objective: {head: linear, penalty_weight: 0}
rounds:
  round1:
    targets: {features: mfcc, clusters: 100}
    trainer: {max_steps: 250000}
  round2:
    targets: {features: round1, layer: 6, clusters: 500}
    trainer: {max_steps: 400000}
scored:
  final: {features: round2, layer: 9, clusters: 500}
