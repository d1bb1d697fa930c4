# Visual HuBERT: two rounds that never hear the audio, then lip reading. Round 2's layer follows AV-HuBERT's.
size: visual
rounds:
  round1:
    targets: {features: hog, clusters: 100, sample: 4}
  round2:
    targets: {features: round1, layer: 9, clusters: 100}
finetune: {preset: auto-decoder}
