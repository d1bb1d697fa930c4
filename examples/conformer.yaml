# One round of HuBERT on a small Conformer, for a few hours of speech on a CPU.
size: small
model:
  encoder:
    mixing: {class_path: conformer.Conformer, init_args: {kernel: 15}}
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 100, sample: 1}
scored:
  final: {features: round1, layer: 4, standardize: true, clusters: 100, sample: 1}
