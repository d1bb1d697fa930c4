# Cross-modal HuBERT on an hour of video and a CPU, then lip reading.
size: visual-small
trainer: {max_steps: 470}
rounds:
  audio1:
    size: small
    targets: {features: mfcc, standardize: true, clusters: 100, sample: 0.5}
  visual1:
    targets: audio1
  audio2:
    size: small
    targets: {features: audio1, layer: 3, standardize: true, clusters: 100, sample: 0.5}
    model: {init_from: audio1}
  visual2:
    targets: audio2
    model: {init_from: visual1}
  visual3:
    targets: {features: audio2, layer: 3, standardize: true, clusters: 100, sample: 0.5}
    model: {init_from: visual2}
scored:
  final: {features: visual3, layer: 3, standardize: true, clusters: 100, sample: 0.5}
finetune: {preset: lips-small}
