# AV-HuBERT large: the fifth round alone, on a fourth-round base model given as --teacher.
size: av-large
rounds:
  round5:
    targets: {features: teacher, layer: 12, clusters: 2000}
    data: {masking: inputs}
finetune:
  preset: auto-decoder
  model: {streams: lips}
