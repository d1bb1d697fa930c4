# AV-HuBERT's five rounds, then lip reading. Masking the fused features gives better units, and the inputs a better model.
size: av-base
rounds:
  round1:
    targets: {features: mfcc, clusters: 100}
  round2:
    targets: {features: round1, layer: 9, clusters: 100}
  round3:
    targets: {features: round2, layer: 12, clusters: 500}
  round4:
    targets: {features: round3, layer: 12, clusters: 1000}
  round5:
    targets: {features: round4, layer: 12, clusters: 2000}
    data: {masking: inputs}
finetune:
  preset: auto-decoder
  model: {streams: lips}
