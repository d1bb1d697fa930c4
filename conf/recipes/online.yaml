# One round of online clustering, with no k-means. It is SpidR, and with --size=dinosr DinoSR.
size: spidr
rounds:
  round1: {}
scored: # the paper's best layers by PNMI and by ABX
  layer5: {features: round1, layer: 5, quantizer: learned}
  layer6: {features: round1, layer: 6, quantizer: learned}
