# An ablation in one run: three lengths of mask on one set of labels. On SLURM the three train side by side.
size: small
rounds:
  span3:
    targets: {features: mfcc, standardize: true, clusters: 100, sample: 1}
    data: {mask_span: 3}
  span6:
    targets: span3
    data: {mask_span: 6}
  span10:
    targets: span3
    data: {mask_span: 10}
scored:
  span3-units: {features: span3, layer: 4, standardize: true, clusters: 100, sample: 1}
  span6-units: {features: span6, layer: 4, standardize: true, clusters: 100, sample: 1}
  span10-units: {features: span10, layer: 4, standardize: true, clusters: 100, sample: 1}
