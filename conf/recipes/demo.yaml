# What `hubert demo` runs on its synthetic speech.
size: small
data: {batch_seconds: 20, pack_seconds: 20}
trainer: {max_steps: 400, val_check_interval: 200, log_every_n_steps: 20}
rounds:
  round1:
    targets: {features: mfcc, standardize: true, clusters: 50, sample: 0.25}
  round2:
    targets: {features: round1, layer: best, standardize: true, clusters: 50, sample: 0.25}
    model: {init_from: round1}
scored:
  final: {features: round2, layer: best, standardize: true, clusters: 50, sample: 0.25}
finetune:
  preset: small-ctc
  data: {batch_seconds: 20, pack_seconds: 20}
  trainer: {max_steps: 700}
