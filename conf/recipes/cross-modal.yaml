# Cross-modal HuBERT: each round's audio units are the targets of a visual model and of the next audio model.
# The audio models follow HuBERT base.
size: visual
rounds:
  audio1:
    size: base
    targets: {features: mfcc, clusters: 100}
    trainer: {max_steps: 250000}
  visual1:
    targets: audio1
  audio2:
    size: base
    targets: {features: audio1, layer: 6, clusters: 500}
  visual2:
    targets: audio2
  visual3:
    targets: {features: audio2, layer: 9, clusters: 500}
finetune: {preset: auto-decoder}
