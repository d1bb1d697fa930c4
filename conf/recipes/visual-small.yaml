# Visual HuBERT on an hour of video and a CPU, then lip reading.
size: visual-small
model:
  objective: {unmasked_weight: 0} # the picture that it sees gives an unmasked frame's unit away
rounds:
  round1:
    targets: {features: hog, standardize: true, clusters: 100, sample: 0.25}
  round2:
    targets: {features: round1, layer: 3, standardize: true, clusters: 100, sample: 0.5}
    model: {init_from: round1}
scored:
  final: {features: round2, layer: 3, standardize: true, clusters: 100, sample: 0.5}
finetune: {preset: lips-small}
