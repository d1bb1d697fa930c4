# BEST-RQ on the encoder of `small`, for a few hours of speech on a CPU. It needs no labels, so it has no targets.
size: small-conv
rounds:
  round1:
    task: best_rq.BestRq
    model: {codes: 1024, learning_rate: 4.0e-3, encoder: {frequency_warp: 0}}
    data: {mask_span: 4}
    trainer: {max_steps: 3000}
scored:
  final: {features: round1, layer: 10, standardize: true, clusters: 100, sample: 1}
  plain-mfcc: {features: mfcc, clusters: 100, sample: 1}
