# The paper's autoencoder with short epochs, for a few hours of speech on two CPU cores, and the units to compare it with.
autoencoder:
  model:
    schedule: {hold_epochs: 3}
  data: {epoch_steps: 600}
  trainer: {devices: 1, max_steps: 7200, checkpoints: {every_minutes: 2}}
scored:
  mfcc-kmeans: {features: mfcc, standardize: true, clusters: 100, sample: 1}
  gammatone-kohonen: {features: gammatone, standardize: true, lattice: 10x10, context: 2, sample: 1}
  bottleneck-kmeans: {features: autoencoder, clusters: 100, context: 2, sample: 1}
  bottleneck-kohonen: {features: autoencoder, lattice: 10x10, context: 2, sample: 1}
